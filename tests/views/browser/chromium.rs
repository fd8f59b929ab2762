//! Drives headless Chromium through its DevTools protocol, over a pipe.

use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use tempfile::TempDir;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --window-size=1400,900";

pub struct Tab {
    browser: Child,
    replies: BufReader<ChildStdout>,
    session: Option<Value>,
    /// All that the page has thrown or asked the network for, any of which fails the test.
    surprises: Vec<Value>,
    _folder: TempDir,
}

impl Tab {
    /// Runs `CHROMIUM`, or else `chromium` from the path.
    pub fn open(page: &str) -> Tab {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("page.html");
        std::fs::write(&file, page).unwrap();
        // Chromium refuses to start as root with its sandbox on.
        let as_root = file.metadata().unwrap().uid() == 0;
        let mut browser = Command::new("sh")
            .args(["-c", "exec \"${CHROMIUM:-chromium}\" \"$@\" 3<&0 4>&1 >/dev/null 2>&1", "sh"])
            .args(FLAGS.split_whitespace().chain(as_root.then_some("--no-sandbox")))
            .arg("--remote-debugging-pipe")
            .arg(format!("--user-data-dir={}/profile", folder.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let replies = BufReader::new(browser.stdout.take().unwrap());
        let mut tab =
            Tab { browser, replies, session: None, surprises: Vec::new(), _folder: folder };
        let target = tab.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": target["targetId"], "flatten": true});
        tab.session = Some(tab.call("Target.attachToTarget", attach)["sessionId"].take());
        for domain in ["Page", "Runtime", "Network"] {
            tab.call(&format!("{domain}.enable"), json!({}));
        }
        tab.send("Page.navigate", json!({"url": format!("file://{}", file.display())}));
        while tab.receive()["method"] != "Page.frameNavigated" {}
        while tab.receive()["method"] != "Page.loadEventFired" {}
        tab
    }

    fn send(&mut self, method: &str, params: Value) {
        let mut request = json!({"id": 1, "method": method, "params": params});
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        let pipe = self.browser.stdin.as_mut().unwrap();
        pipe.write_all(format!("{request}\0").as_bytes()).expect("Chromium runs");
    }

    fn receive(&mut self) -> Value {
        let mut bytes = Vec::new();
        self.replies.read_until(0, &mut bytes).unwrap();
        assert_eq!(bytes.pop(), Some(0), "Chromium has ended, or is not installed");
        let message: Value = serde_json::from_slice(&bytes).unwrap();
        let url = message["params"]["request"]["url"].as_str();
        if message["method"] == "Runtime.exceptionThrown"
            || url.is_some_and(|it| !it.ends_with("/page.html"))
        {
            self.surprises.push(message.clone());
        }
        message
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.send(method, params);
        let mut reply = std::iter::repeat_with(|| self.receive()).find(|it| it["id"] == 1).unwrap();
        assert_eq!(reply["error"], Value::Null, "{method}");
        reply["result"].take()
    }

    /// The value of a script, once the page has been painted.
    pub fn ask(&mut self, script: &str) -> Value {
        let painted =
            "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))";
        let expression = format!("{painted}.then(() => {script})");
        let params = json!({"expression": expression, "awaitPromise": true, "returnByValue": true});
        let mut reply = self.call("Runtime.evaluate", params);
        assert_eq!(reply["exceptionDetails"], Value::Null, "{script}");
        reply["result"]["value"].take()
    }

    pub fn text(&mut self, selector: &str) -> String {
        let text = self.ask(&format!("document.querySelector('{selector}').innerText"));
        text.as_str().unwrap().to_owned()
    }

    /// `place` is a script that gives a point within the element.
    fn mouse(&mut self, selector: &str, place: &str, kinds: &[&str], mut event: Value) {
        let corner = self
            .ask(&format!("document.querySelector('{selector}').getBoundingClientRect().toJSON()"));
        let point = self.ask(place);
        for (index, axis) in ["x", "y"].into_iter().enumerate() {
            event[axis] = json!(corner[axis].as_f64().unwrap() + point[index].as_f64().unwrap());
        }
        for kind in kinds {
            event["type"] = json!(kind);
            self.call("Input.dispatchMouseEvent", event.clone());
        }
    }

    pub fn hover(&mut self, selector: &str, place: &str) {
        self.mouse(selector, place, &["mouseMoved"], json!({}));
    }

    pub fn click(&mut self, selector: &str, place: &str) {
        let button = json!({"button": "left", "clickCount": 1});
        self.mouse(selector, place, &["mousePressed", "mouseReleased"], button);
    }

    /// Scrolls to the element with this number among those that `selector` picks, and clicks it.
    pub fn click_nth(&mut self, selector: &str, index: usize) {
        let target = format!("document.querySelectorAll('{selector}')[{index}]");
        self.ask(&format!("{target}.scrollIntoView({{block: 'nearest'}})"));
        let middle = format!(
            "{{ const [it, all] = [{target}, document.body].map(it => it.getBoundingClientRect()); \
             return [it.x + it.width / 2 - all.x, it.y + it.height / 2 - all.y]; }}"
        );
        self.click("body", &middle);
    }

    /// Each word of `keys` is a key's name in the DOM.
    pub fn press(&mut self, keys: &str) {
        for key in keys.split(' ') {
            let (code, text) = match key {
                "Tab" => (9, ""),
                "Enter" => (13, "\r"),
                _ => (0, if key.len() == 1 { key } else { "" }),
            };
            for kind in ["keyDown", "keyUp"] {
                let event =
                    json!({"type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code});
                self.call("Input.dispatchKeyEvent", event);
            }
        }
    }

    pub fn resize(&mut self, width: u32, height: u32) {
        let size =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", size);
    }

    /// `light` or `dark`.
    pub fn prefer(&mut self, scheme: &str) {
        let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
        self.call("Emulation.setEmulatedMedia", json!({"features": features}));
    }

    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let script =
            format!("[...document.querySelectorAll('{selector}')].map(it => it.innerText)");
        serde_json::from_value(self.ask(&script)).unwrap()
    }

    /// Whether the element is within the window, with nothing over its middle.
    pub fn sees(&mut self, selector: &str) -> bool {
        let script = format!(
            "{{ const it = document.querySelector('{selector}'), box = it.getBoundingClientRect(); \
             return box.left >= 0 && box.right <= innerWidth && \
             it.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2)); }}"
        );
        self.ask(&script) == true
    }

    /// Turns the wheel one notch away from the reader.
    pub fn wheel(&mut self, selector: &str, place: &str) {
        self.mouse(selector, place, &["mouseWheel"], json!({"deltaX": 0, "deltaY": -120}));
    }
}

impl Drop for Tab {
    /// Chromium ends when its pipe closes, which waiting does.
    fn drop(&mut self) {
        let _ = self.browser.wait();
        assert!(self.surprises.is_empty() || std::thread::panicking(), "{:?}", self.surprises);
    }
}
