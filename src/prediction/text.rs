//! One prediction, for people.

use super::{CriticalLine, LinkLoad, Prediction};
use crate::size;
use crate::table::table;
use std::fmt;

const LINES_SHOWN: usize = 10;

impl fmt::Display for Prediction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Prediction { collective, placement, ranks, topology, time_us, form, protocol, .. } =
            self;
        let file = if self.is_selected { &self.algorithm } else { &self.file };
        let bytes = size::format(self.bytes);
        writeln!(
            f,
            "{file}: {collective} of {bytes} bytes, {placement}, {ranks} ranks on {topology}"
        )?;
        let tiles = if self.tiles == 1 { "1 tile".into() } else { format!("{} tiles", self.tiles) };
        writeln!(f, "\npredicted time   {time_us:.2} us ({form}, {protocol}, {tiles})")?;
        if self.in_a_row_us < 0.99 * time_us {
            let in_a_row_us = self.in_a_row_us;
            writeln!(f, "in a row         {in_a_row_us:.2} us a call, which selection goes by")?;
        }
        if let Some(bound_us) = self.latency_bound_us {
            writeln!(f, "latency bound    {bound_us:.2} us")?;
        }
        if let Some((bound_us, bottleneck)) = self.bandwidth_bound_us.zip(self.bottleneck.as_ref())
        {
            writeln!(f, "bandwidth bound  {bound_us:.2} us, set by {bottleneck}")?;
        }
        if let Some(gap) = self.gap {
            writeln!(f, "gap              {gap:.2} times the higher bound")?;
        }
        if let Some(LinkLoad { name, bytes, busy_us }) = &self.busiest_link {
            let share = 100.0 * busy_us / time_us;
            writeln!(f, "busiest link     {name}: {bytes:.0} bytes, busy {share:.0}% of the time")?;
        }
        write!(f, "\ncritical path\n{}", table(&self.critical_rows()))?;
        if !self.advice.is_empty() {
            writeln!(f, "\nwhat to try")?;
        }
        self.advice.iter().try_for_each(|line| writeln!(f, "- {line}"))
    }
}

impl Prediction {
    fn critical_rows(&self) -> Vec<[String; 5]> {
        let row = |line: &CriticalLine, place: String| {
            let share = 100.0 * line.time_us / self.time_us.max(f64::MIN_POSITIVE);
            let [time, latency] = [line.time_us, line.latency_us].map(|time| format!("{time:.2}"));
            [time, format!("{share:.0}%"), latency, line.steps.to_string(), place]
        };
        let describe = |line: &CriticalLine| match line.file.as_ref().zip(line.line) {
            Some((file, number)) => format!("{file}:{number}  {}", line.excerpt),
            None => "steps that the compiler added".into(),
        };
        let lines = &self.critical_path;
        let mut rows =
            vec![["TIME (us)", "SHARE", "IN LATENCY", "STEPS", "WHERE"].map(String::from)];
        rows.extend(lines.iter().take(LINES_SHOWN).map(|line| row(line, describe(line))));
        if let Some(rest @ [_, ..]) = lines.get(LINES_SHOWN..) {
            let sum = CriticalLine {
                steps: rest.iter().map(|line| line.steps).sum(),
                time_us: rest.iter().map(|line| line.time_us).sum(),
                latency_us: rest.iter().map(|line| line.latency_us).sum(),
                ..CriticalLine::default()
            };
            rows.push(row(&sum, format!("{} other lines", rest.len())));
        }
        let launch = CriticalLine { time_us: self.launch_us, ..CriticalLine::default() };
        rows.push(row(&launch, "launch".into()));
        rows
    }
}
