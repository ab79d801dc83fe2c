//! `docs/guide/openapi.json` against the service. Every reply that any test gets from `ask` is checked.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::*;

static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../../../docs/guide/openapi.json")).unwrap()
});

fn follow(node: &Value) -> &Value {
    match node["$ref"].as_str() {
        Some(place) => DOCUMENT.pointer(&place[1..]).expect(place),
        None => node,
    }
}

fn list(node: &Value) -> &[Value] {
    node.as_array().map_or(&[], Vec::as_slice)
}

/// Stricter than a validator: a field that the document lacks is a fault too.
fn check_value(value: &Value, schema: &Value, place: &str) {
    let schema = follow(schema);
    let is = |kind: &str| schema["type"] == kind || list(&schema["type"]).contains(&kind.into());
    let fits = match value {
        Value::Null => is("null"),
        Value::Bool(_) => is("boolean"),
        Value::Number(number) => is(if number.is_u64() { "integer" } else { "number" }),
        Value::String(_) => {
            is("string")
                && schema
                    .get("enum")
                    .is_none_or(|all| list(all).contains(value))
        }
        Value::Array(items) => {
            for item in items {
                check_value(item, &schema["items"], place);
            }
            is("array")
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                check_value(field, &schema["properties"][key], &format!("{place}.{key}"));
            }
            let has = |key: &Value| fields.contains_key(key.as_str().unwrap());
            is("object") && list(&schema["required"]).iter().all(has)
        }
    };
    assert!(fits, "{place} is {value}, and openapi.json says {schema}");
}

pub(super) fn check_reply(request: &str, answer: &Answer) {
    let mut words = request.split([' ', '?']);
    let (method, path) = (words.next().unwrap(), words.next().unwrap_or_default());
    let responses = &DOCUMENT["paths"][path][method.to_lowercase()]["responses"];
    let response = match responses.get(answer.code.to_string()) {
        Some(response) => response,
        None if responses.is_null() || [400, 408, 431].contains(&answer.code) => {
            &DOCUMENT["components"]["responses"]["Refused"]
        }
        None => panic!("openapi.json lacks {} for {method} {path}", answer.code),
    };
    let kind = answer.header("Content-Type").split(';').next().unwrap();
    let schema = &follow(response)["content"][kind]["schema"];
    match kind {
        "application/json" => check_value(&answer.json(), schema, path),
        _ => assert_eq!(schema["type"], "string", "{method} {path} gives {kind}"),
    }
}

#[test]
fn the_document_has_just_the_routes_that_are_served() {
    let paths = DOCUMENT["paths"].as_object().unwrap();
    assert_eq!(
        BTreeSet::from_iter(paths.keys().map(String::as_str)),
        kernel::mgmt::testing::paths().collect()
    );
    let same = file(&format!("{STANDARD}{MANAGEMENT}"));
    for (path, operations) in paths {
        let lab = managed();
        let client = Client::new(&lab, 50);
        for method in ["GET", "PUT", "POST", "PATCH", "DELETE", "OPTIONS"] {
            let ask = |query: &str, token| {
                let length = format!("Content-Length: {}\r\n", same.len());
                client.ask(&(head(&format!("{method} {path}{query}"), token, &length) + &same))
            };
            let Some(operation) = operations.get(method.to_lowercase()) else {
                let answer = ask("", TOKEN);
                let allowed = answer.header("Allow").to_lowercase();
                let allowed = allowed.split(", ").filter(|&it| it != "head");
                assert_eq!(answer.code, 405);
                assert!(allowed.eq(operations.as_object().unwrap().keys()));
                continue;
            };
            let is_open = operation.get("security").is_some();
            assert_eq!(ask("", "wrong").code, if is_open { 200 } else { 401 });
            let parameters = list(&operation["parameters"]).iter().map(follow);
            if parameters.clone().any(|it| it["required"] == true) {
                assert_eq!(ask("", TOKEN).code, 400);
                continue;
            }
            // This lab has no slots for firmware.
            let expected = if path.ends_with("rollback") { 422 } else { 200 };
            assert_eq!(ask("", TOKEN).code, expected);
            for parameter in parameters.filter(|it| it["in"] == "query") {
                let name = parameter["name"].as_str().unwrap();
                assert_eq!(ask(&format!("?{name}=1"), TOKEN).code, 200);
            }
        }
        if operations.get("get").is_none() {
            continue;
        }
        let stream = client.connect(PORT).unwrap();
        stream.send(head(&format!("HEAD {path}"), TOKEN, "").as_bytes());
        let reply = String::from_utf8(stream.receive_to_end()).unwrap();
        assert!(reply.starts_with("HTTP/1.1 200 "), "{reply}");
        assert_eq!(reply.split_once("\r\n\r\n").unwrap().1, "");
    }
}
