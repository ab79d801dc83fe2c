//! Headless Chromium, driven through its DevTools protocol on a pipe.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use end_to_end::{TempDir, tempdir, test_tool};
use serde_json::{Value, json};

const FLAGS: &str = "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync --no-proxy-server \
    --hide-scrollbars";
const PATIENCE: Duration = Duration::from_secs(180);

pub struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    /// That of the one tab.
    session: Option<Value>,
    last_id: u64,
    events: Vec<Value>,
    folder: TempDir,
}

impl Browser {
    /// It trusts the `authority`, which is PEM, as it would after a user's import.
    pub fn start(authority: &str) -> Self {
        let folder = tempdir().unwrap();
        let (file, database) = (folder.path().join("pem"), folder.path().join(".pki/nssdb"));
        fs::write(&file, authority).unwrap();
        fs::create_dir_all(&database).unwrap();
        let mut import = Command::new(test_tool("certutil"));
        import.arg("-d").arg(format!("sql:{}", database.display()));
        import.args(["-A", "-n", "pollux", "-t", "C,,", "-i"]);
        crate::run(import.arg(file)).assert_success();

        let mut command = Command::new("sh");
        command.env("HOME", folder.path());
        // It takes commands on descriptor 3, and answers on 4.
        command.args(["-c", r#"exec "$0" "$@" 3<&0 4>&1 >&2 </dev/null"#]);
        command.arg(test_tool("chromium")).args(FLAGS.split(' '));
        command.arg(format!("--user-data-dir={}", folder.path().display()));
        command.stderr(File::create(folder.path().join("log")).unwrap());
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let mut browser = Self {
            replies: BufReader::new(process.stdout.take().unwrap()),
            process,
            session: None,
            last_id: 0,
            events: Vec::new(),
            folder,
        };
        let mut tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        tab["flatten"] = true.into();
        browser.session = Some(browser.call("Target.attachToTarget", tab)["sessionId"].take());
        browser.call("Network.enable", json!({}));
        browser.call("Runtime.enable", json!({}));
        browser
    }

    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.last_id += 1;
        let mut request = json!({"id": self.last_id, "method": method, "params": parameters});
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        // If it has ended, its log says more than this error.
        let _ = write!(self.process.stdin.as_ref().unwrap(), "{request}\0");
        loop {
            let mut bytes = Vec::new();
            self.replies.read_until(0, &mut bytes).unwrap();
            if bytes.pop().is_none() {
                let log = fs::read_to_string(self.folder.path().join("log")).unwrap();
                panic!("Chromium has ended\n{log}");
            }
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            if message["id"] == self.last_id {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    /// Gives the browser's error, if the page does not load.
    pub fn open(&mut self, url: &str) -> Value {
        self.call("Page.navigate", json!({"url": url}))["errorText"].take()
    }

    /// Types into the field that has the focus, and presses Enter.
    pub fn enter(&mut self, text: &str) {
        self.call("Input.insertText", json!({"text": text}));
        let key =
            json!({"type": "keyDown", "key": "Enter", "windowsVirtualKeyCode": 13, "text": "\r"});
        self.call("Input.dispatchKeyEvent", key);
    }

    pub fn evaluate(&mut self, expression: &str) -> Value {
        let parameters = json!({"expression": expression, "returnByValue": true});
        self.call("Runtime.evaluate", parameters)["result"]["value"].take()
    }

    #[track_caller]
    pub fn wait_until(&mut self, condition: &str) {
        println!("waiting until {condition}");
        let start = Instant::now();
        while self.evaluate(condition) != true {
            if start.elapsed() > PATIENCE {
                let shown = self.evaluate("document.body.innerText");
                panic!("never true: {condition}\n{shown}");
            }
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    /// Waits until the user can see `text` in the element that `selector` names.
    #[track_caller]
    pub fn wait_for_text(&mut self, selector: &str, text: &str) {
        let element = format!("document.querySelector({})", json!(selector));
        self.wait_until(&format!(
            "{element}.checkVisibility() && {element}.innerText.includes({})",
            json!(text)
        ));
    }

    /// The parameters of each event of this kind so far.
    pub fn events(&self, method: &str) -> Vec<&Value> {
        let events = self.events.iter().filter(|it| it["method"] == method);
        events.map(|it| &it["params"]).collect()
    }

    pub fn set_width(&mut self, width: u32) {
        let size = json!({"width": width, "height": 600, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", size);
    }

    /// The whole page, as WebP.
    pub fn picture(&mut self) -> Vec<u8> {
        let how = json!({"format": "webp", "quality": 85, "captureBeyondViewport": true});
        let picture = self.call("Page.captureScreenshot", how);
        BASE64_STANDARD
            .decode(picture["data"].as_str().unwrap())
            .unwrap()
    }
}

impl Drop for Browser {
    /// It ends when its pipe closes, and takes its helpers along.
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        let _ = std::io::copy(&mut self.replies, &mut std::io::sink());
        let _ = self.process.wait();
    }
}
