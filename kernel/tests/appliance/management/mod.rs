//! The management API, as an HTTPS client sees it.

mod apart;
mod aside;
mod changes;
mod client;
mod etags;
mod identity;
mod limits;
mod logs;
mod openapi;
mod provisioning;
mod reading;
mod reboot;
mod reservations;
mod saving;
mod tls;
mod tokens;
mod volumes;

use std::cell::Cell;
use std::rc::Rc;

use kernel::mgmt::{LogLine, Platform};
use serde_json::Value;

use crate::harness::*;
use client::{Client, Stream};

const PORT: u16 = 8080;
const TOKEN: &str = "s3cret-token-of-tests";
const MANAGEMENT: &str = "[management]\ntoken = 's3cret-token-of-tests'\n";
const KEY: &str = "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";

/// A machine with a two-line log, and as much free memory as the test says.
struct Machine(Rc<Cell<usize>>);

impl Platform for Machine {
    fn free_memory(&self) -> u64 {
        self.0.get() as u64
    }

    fn set_aside(&self, bytes: usize) -> bool {
        bytes <= self.0.get()
    }

    fn log_line(&self, from: u64) -> Option<LogLine> {
        let number = from.max(5);
        (number < 7).then(|| LogLine {
            number,
            time: seconds(number),
            level: log::Level::Warn,
            text: format!("line \"{number}\"\n\x1b"),
        })
    }
}

/// Gives the lab, and its machine's free memory.
fn start(setup: Setup) -> (Lab, Rc<Cell<usize>>) {
    let (lab, free) = (setup.start(), Rc::new(Cell::new(64 << 20)));
    lab.control().use_platform(Machine(free.clone()));
    lab.turns(10);
    (lab, free)
}

fn managed() -> Lab {
    start(Setup::standard(3, MANAGEMENT)).0
}

/// The whole of a file, as the lab would boot with it.
fn file(config: &str) -> String {
    format!("network.address = '192.0.2.10/24'\n{config}")
}

fn standard() -> String {
    file(&format!("{STANDARD}{MANAGEMENT}"))
}

#[derive(Debug)]
struct Answer {
    code: u16,
    head: String,
    body: String,
}

impl Answer {
    #[track_caller]
    fn parse(bytes: Vec<u8>) -> Self {
        let text = String::from_utf8(bytes).unwrap();
        let (head, mut rest) = text.split_once("\r\n\r\n").expect(&text);
        let mut body = String::new();
        if head.contains("Transfer-Encoding: chunked") {
            while rest != "0\r\n\r\n" {
                let (size, tail) = rest.split_once("\r\n").expect("a whole reply");
                let (chunk, tail) = tail.split_at(usize::from_str_radix(size, 16).unwrap());
                body += chunk;
                rest = tail.strip_prefix("\r\n").unwrap();
            }
        } else {
            body += rest;
            let length = format!("Content-Length: {}", body.len());
            assert!(
                !head.contains("Content-Length") || head.ends_with(&length),
                "{text}"
            );
        }
        assert!(
            !text.contains("s3cret") && !text.contains("AQEBAQEB"),
            "{text}"
        );
        Self {
            code: head[9..12].parse().unwrap(),
            head: head.into(),
            body,
        }
    }

    #[track_caller]
    fn header(&self, name: &str) -> &str {
        let mut lines = self.head.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        value.expect(&self.head)
    }

    #[track_caller]
    fn json(&self) -> Value {
        serde_json::from_str(&self.body).expect(&self.body)
    }
}

fn head(line: &str, token: &str, more: &str) -> String {
    format!("{line} HTTP/1.1\r\nHost: pollux\r\nAuthorization: Bearer {token}\r\n{more}\r\n")
}

fn put_head(query: &str, length: usize) -> String {
    head(
        &format!("PUT /api/v1/config{query}"),
        TOKEN,
        &format!("Content-Length: {length}\r\n"),
    )
}

trait Http {
    fn ask(&self, request: &str) -> Answer;

    #[track_caller]
    fn get(&self, path: &str) -> Answer {
        let answer = self.ask(&head(&format!("GET {path}"), TOKEN, ""));
        assert_eq!(answer.code, 200, "{answer:?}");
        answer
    }

    #[track_caller]
    fn status(&self) -> Value {
        self.get("/api/v1/status").json()
    }

    #[track_caller]
    fn put(&self, query: &str, file: &str) -> (u16, Value) {
        let answer = self.ask(&(put_head(query, file.len()) + file));
        (answer.code, answer.json())
    }
}

impl Http for Client<'_> {
    #[track_caller]
    fn ask(&self, request: &str) -> Answer {
        let stream = self.connect(PORT).expect("management listens");
        stream.send(request.as_bytes());
        let answer = Answer::parse(stream.receive_to_end());
        assert!(stream.has_close_notify.get());
        openapi::check_reply(request, &answer);
        answer
    }
}
