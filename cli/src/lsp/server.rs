//! The loop that keeps the open files, their diagnostics and the prover in step with the editor.

use super::analysis::Analysis;
use super::findings::{Finding, findings, import_of};
use super::positions::{Lines, Position, Range};
use super::prover::{BufferNote, Job, Prover, Report, Settings};
use super::requests::{self, Refusal};
use super::workspace::{Workspace, name_of};
use lsp_server::{Connection, ErrorCode, Message, Notification, Request, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::{BTreeMap, VecDeque};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

/// A proof starts once the typing has paused for this long.
const PAUSE: Duration = Duration::from_millis(150);

enum Event {
    Editor(Option<Message>),
    /// From the prover with this number.
    Prover(u64, Option<Report>),
}

#[derive(Default)]
pub struct Document {
    pub is_xml: bool,
    version: Value,
    /// Whether it, or a file that it imports, has changed since it was last read.
    is_stale: bool,
    imports: Vec<String>,
    findings: Vec<Finding>,
    pub buffers: Vec<BufferNote>,
    pub times: Vec<(Position, String)>,
}

struct Server<'a> {
    connection: &'a Connection,
    events: Sender<Event>,
    refreshes_hints: bool,
    settings: Settings,
    workspace: Workspace,
    documents: BTreeMap<String, Document>,
    /// The files to prove, the latest edited first. The first is being proved if there is a prover.
    unproved: VecDeque<String>,
    prover: Option<Prover>,
    provers_started: u64,
    requests_sent: i32,
    last_edit: Instant,
    is_shut_down: bool,
}

/// Serves until the editor leaves, and says whether it asked for a shutdown first.
pub fn serve(connection: Connection, client: &Value) -> bool {
    let (events, inbox) = mpsc::channel();
    let (messages, forward) = (connection.receiver.clone(), events.clone());
    std::thread::spawn(move || {
        messages
            .iter()
            .map(Some)
            .chain([None])
            .try_for_each(|it| forward.send(Event::Editor(it)).ok())
    });
    let mut server = Server {
        connection: &connection,
        events,
        refreshes_hints: client["capabilities"]["workspace"]["inlayHint"]["refreshSupport"] == true,
        settings: Settings::default(),
        workspace: Workspace::default(),
        documents: BTreeMap::new(),
        unproved: VecDeque::new(),
        prover: None,
        provers_started: 0,
        requests_sent: 0,
        last_edit: Instant::now(),
        is_shut_down: false,
    };
    let folders = client["workspaceFolders"].as_array().into_iter().flatten().map(|it| &it["uri"]);
    let folders = folders.chain([&client["rootUri"]]).filter_map(Value::as_str).map(name_of);
    server.workspace.folders = folders.collect();
    server.workspace.folders.dedup();
    server.configure(&client["initializationOptions"]);
    loop {
        // Edits that have piled up are all applied before any is read.
        let event = inbox.try_recv().or_else(|_| inbox.recv_timeout(server.catch_up()));
        match event {
            Ok(Event::Editor(Some(Message::Request(request)))) => server.answer(request),
            Ok(Event::Editor(Some(Message::Notification(it)))) if it.method != "exit" => {
                server.notice(&it.method, &it.params)
            }
            Ok(Event::Editor(Some(Message::Response(_)))) | Err(RecvTimeoutError::Timeout) => {}
            Ok(Event::Prover(number, report)) => server.hear(number, report),
            Ok(Event::Editor(_)) | Err(RecvTimeoutError::Disconnected) => {
                return server.is_shut_down;
            }
        }
    }
}

impl Server<'_> {
    /// If the editor has gone, the loop hears of it from the other direction.
    fn send(&self, message: impl Into<Message>) {
        let _ = self.connection.sender.send(message.into());
    }

    fn answer(&mut self, Request { id, method, params }: Request) {
        self.send(match self.result(&method, &params) {
            Ok(result) => Response::new_ok(id, result),
            Err((code, message)) => Response::new_err(id, code as i32, message),
        });
        if method == "shutdown" {
            (self.is_shut_down, self.prover) = (true, None);
            self.unproved.clear();
        }
    }

    fn result(&self, method: &str, params: &Value) -> Result<Value, Refusal> {
        let name =
            self.workspace.name_of(params["textDocument"]["uri"].as_str().unwrap_or_default());
        match self.documents.get(&name) {
            _ if self.is_shut_down => {
                Err((ErrorCode::InvalidRequest, "the server is shut down".into()))
            }
            _ if method == "shutdown" => Ok(Value::Null),
            _ if !requests::METHODS.contains(&method) => {
                Err((ErrorCode::MethodNotFound, format!("no method `{method}`")))
            }
            Some(document) => requests::answer(&self.workspace, &name, document, method, params),
            None => Ok(Value::Null),
        }
    }

    fn notice(&mut self, method: &str, params: &Value) {
        let item = &params["textDocument"];
        let uri = item["uri"].as_str().unwrap_or_default();
        let (name, texts) = (self.workspace.name_of(uri), &mut self.workspace.texts.0);
        match method {
            "textDocument/didOpen" => {
                let is_xml = item["languageId"] == "xml" || name.ends_with(".xml");
                texts.insert(name.clone(), item["text"].as_str().unwrap_or_default().into());
                self.workspace.uris.insert(name.clone(), uri.to_owned());
                self.documents.insert(
                    name.clone(),
                    Document { is_xml, version: item["version"].clone(), ..Document::default() },
                );
            }
            "textDocument/didChange" => {
                let Some((text, document)) =
                    texts.get_mut(&name).zip(self.documents.get_mut(&name))
                else {
                    return;
                };
                let changes = params["contentChanges"].as_array().into_iter().flatten();
                *text = changes.fold(text.to_string(), apply).into();
                document.version = item["version"].clone();
            }
            "textDocument/didClose" => {
                texts.remove(&name);
                self.documents.remove(&name);
                self.workspace.uris.remove(&name);
                let params = json!({"uri": uri, "diagnostics": []});
                self.send(Notification::new("textDocument/publishDiagnostics".into(), params));
            }
            "workspace/didChangeConfiguration" => {
                return self.configure(&params["settings"]["msccl"]);
            }
            "workspace/didChangeWatchedFiles" => {
                let changes = params["changes"].as_array().into_iter().flatten();
                let mut changed = changes.filter_map(|it| it["uri"].as_str()).map(name_of);
                if changed.any(|it| !texts.contains_key(&it)) {
                    self.outdate(|_, document| !document.is_xml);
                }
                return;
            }
            _ => return,
        }
        // A file with faults may be waiting for this very import to exist.
        let opens = method == "textDocument/didOpen";
        self.outdate(|other, it| {
            other == name
                || it.imports.contains(&name)
                || opens && !it.is_xml && !it.findings.is_empty()
        });
    }

    fn configure(&mut self, settings: &Value) {
        match Option::<Settings>::deserialize(settings) {
            Ok(Some(settings)) if settings != self.settings => {
                self.settings = settings;
                self.outdate(|_, _| true);
            }
            Ok(_) => {}
            Err(error) => {
                let params = json!({"type": 1, "message": format!("msccl's settings: {error}")});
                self.send(Notification::new("window/showMessage".into(), params));
            }
        }
    }

    /// Drops what is known of the files that `is_affected` picks. The prover stops in any case, so
    /// that the file being edited never waits behind another.
    fn outdate(&mut self, is_affected: impl Fn(&str, &Document) -> bool) {
        let mut had_times = false;
        for (_, document) in self.documents.iter_mut().filter(|(name, it)| is_affected(name, it)) {
            document.is_stale = true;
            had_times |= !std::mem::take(&mut document.times).is_empty();
        }
        if had_times {
            self.refresh_hints();
        }
        self.unproved.retain(|name| self.documents.get(name).is_some_and(|it| !it.is_stale));
        (self.prover, self.last_edit) = (None, Instant::now());
    }

    /// Reads the files that changed and starts the next proof. Gives how long there is nothing to do.
    fn catch_up(&mut self) -> Duration {
        let stale = self.documents.iter().filter(|(_, it)| it.is_stale);
        for name in stale.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.read(&name);
            self.publish(&name);
        }
        let Some(name) = self.unproved.front().filter(|_| self.prover.is_none()).cloned() else {
            return Duration::MAX;
        };
        if let Some(left) = PAUSE.checked_sub(self.last_edit.elapsed()) {
            return left;
        }
        // An earlier prover of this text may have been stopped after its first findings.
        self.documents.entry(name.clone()).or_default().findings.clear();
        let (is_xml, mut texts) = (self.documents[&name].is_xml, self.workspace.texts.clone());
        texts.0.retain(|other, _| *other == name || self.documents[&name].imports.contains(other));
        self.provers_started += 1;
        let (number, events) = (self.provers_started, self.events.clone());
        let job = Job { name, is_xml, texts, settings: self.settings.clone() };
        match Prover::start(&job, move |report| _ = events.send(Event::Prover(number, report))) {
            Ok(prover) => self.prover = Some(prover),
            Err(error) => self.finish_proof(Some(error.to_string())),
        }
        Duration::ZERO
    }

    fn read(&mut self, name: &str) {
        let (text, texts) = (self.workspace.texts.0[name].clone(), &self.workspace.texts);
        let Some(document) = self.documents.get_mut(name) else { return };
        document.is_stale = false;
        let is_provable = if document.is_xml {
            document.findings.clear();
            // Editors hand over every XML file, and most are no schedules.
            text.split("<algo").skip(1).any(|rest| !rest.starts_with(char::is_alphanumeric))
        } else {
            let analysis = Analysis::new(name, text, texts);
            let (outline, file) = (&analysis.outline, analysis.file);
            document.findings = findings(&outline.faults, (&analysis.sources, file), |it| {
                import_of(&outline.imports, file, it)
            });
            document.imports = analysis.imports();
            outline.faults.is_empty() && outline.signature.is_some()
        };
        if is_provable && !self.is_shut_down {
            self.unproved.push_front(name.to_owned());
        }
    }

    fn hear(&mut self, number: u64, report: Option<Report>) {
        let is_current = number == self.provers_started && self.prover.is_some();
        let Some(name) = self.unproved.front().filter(|_| is_current).cloned() else { return };
        let Some(document) = self.documents.get_mut(&name) else { return };
        match report {
            Some(Report::Buffers(buffers)) => document.buffers = buffers,
            Some(Report::Findings(findings)) => {
                document.findings.extend(findings);
                self.publish(&name);
            }
            Some(Report::Times(times)) => {
                document.times = times;
                self.refresh_hints();
            }
            None => {
                let failure = self.prover.take().and_then(Prover::failure);
                self.finish_proof(failure);
            }
        }
    }

    fn refresh_hints(&mut self) {
        if self.refreshes_hints {
            self.requests_sent += 1;
            self.send(Request::new(
                self.requests_sent.into(),
                "workspace/inlayHint/refresh".into(),
                (),
            ));
        }
    }

    fn finish_proof(&mut self, failure: Option<String>) {
        if let Some((name, why)) = self.unproved.pop_front().zip(failure)
            && let Some(document) = self.documents.get_mut(&name)
        {
            document.findings.push(Finding::obstacle(format!("the proof stopped: {why}")));
            self.publish(&name);
        }
    }

    fn publish(&self, name: &str) {
        let document = &self.documents[name];
        let diagnostics: Value =
            document.findings.iter().map(|it| it.to_json(&self.workspace)).collect();
        let params = json!({"uri": self.workspace.uris[name], "version": document.version, "diagnostics": diagnostics});
        self.send(Notification::new("textDocument/publishDiagnostics".into(), params));
    }
}

/// A change without a range is the whole new text.
fn apply(mut text: String, change: &Value) -> String {
    let new = change["text"].as_str().unwrap_or_default();
    let Ok(Range { start, end }) = Range::deserialize(&change["range"]) else {
        return new.to_owned();
    };
    let [start, end] = {
        let lines = Lines::new(&text);
        [start, end].map(|it| lines.offset(it))
    };
    text.replace_range(start..end.max(start), new);
    text
}
