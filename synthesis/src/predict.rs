//! Proves a source and predicts its time, as `msccl simulate` does.

use crate::source::Source;
use crate::{Error, Request};
use msccl_algorithms::invocation::base_name;
use msccl_algorithms::{LoadError, LoadOptions};
use msccl_compiler::{Code, Form, Protocol, SizeRange};
use msccl_cost::SimulateOptions;
use msccl_selection::{Fabric, Reach, Selection, Selector, Settings};
use msccl_topology::Topology;
use std::sync::Arc;

/// A simulated call, in the form and protocol that selection picks for it.
#[derive(Clone, Copy, Debug)]
pub struct Prediction {
    pub time_us: f64,
    pub form: Form,
    pub protocol: Protocol,
}

/// What a job on the whole machine has, if it sets no variable.
pub(crate) fn selector(topology: &Topology) -> Result<Selector, Error> {
    let fabric = Fabric::on(topology, topology.ranks());
    Ok(Selector::on_topology(&Settings::default(), fabric, topology.clone())?)
}

/// The ways to run one proved schedule.
pub(crate) struct Compiled(Selection);

impl Compiled {
    /// `None` if the schedule is past a limit of the language, the compiler or a GPU. A built-in
    /// goes by its name, since selection has rules of its own for those.
    pub fn new(
        source: &Source,
        builtin: Option<&str>,
        (request, selector): (&Request<'_>, &Selector),
    ) -> Result<Option<Self>, Error> {
        let builtin = builtin.map(base_name);
        let text = source.text(builtin.unwrap_or("synthesised"), SizeRange::default()).into();
        // A job loads a file for both placements, and so runs programs that serve both.
        let options = LoadOptions::default();
        let importer = &msccl_algorithms::import;
        let schedule = match msccl_algorithms::load_text(
            builtin.unwrap_or("synthesised.msccl"),
            text,
            &options,
            importer,
            &|_| (),
        ) {
            Ok(loaded) => Arc::new(loaded.schedule),
            Err(LoadError::Rejected(it))
                if it.diagnostics.iter().any(|it| it.code == Code::Limit) =>
            {
                return Ok(None);
            }
            Err(fault) => return Err(Error::Rejected(fault)),
        };
        let select =
            if builtin.is_some() { Selector::select_for } else { Selector::select_as_file };
        Ok(select(selector, schedule, request.placement).ok().map(Compiled))
    }

    pub fn predict(&self, topology: &Topology, bytes: u64) -> Result<Prediction, Error> {
        let candidate = &self.0.candidates()[self.0.choose(bytes, Reach::Expected)?];
        let (form, protocol) = (candidate.form(), candidate.protocol);
        let options = SimulateOptions { bytes, ..Default::default() };
        let wired = msccl_cost::wire_on(&candidate.variant()?, protocol, topology);
        let time_us = msccl_cost::simulate(&wired, topology, options).time_us;
        Ok(Prediction { time_us, form, protocol })
    }
}
