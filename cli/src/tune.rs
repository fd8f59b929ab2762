//! `msccl tune`: times every candidate on this machine, and writes the table of the fastest.

use crate::failure::{Failure, Outcome};
use crate::ranks::{self, RankArgs, Ranks, Timing};
use crate::{output, progress};
use msccl::size;
use msccl_compiler::{CollectiveKind, Placement, Rank};
use msccl_executor::{Algorithm, Backend};
use msccl_harness::Trial;
use msccl_selection::{Candidate, Reach, Selection, TuningBuilder, TuningTable};
use serde::Serialize;
use std::path::{Path, PathBuf};

/// Long enough to drown the start of a round.
const ROUND_US: f64 = 600.0;
/// The fastest counts, since a host thread that launches late spoils a round this short.
const ROUNDS: usize = 6;
/// A candidate this many times slower than the best, and falling behind, is not tried at larger sizes.
const HOPELESS: f64 = 12.0;
const DEFAULT_TABLE: &str = "msccl-tuning.json";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl tune allreduce alltoall --ranks 8 -o tuning.json
  msccl tune --ranks 2,4,8 -b 1K -e 256M --measurements timings.csv")]
pub struct Args {
    /// The collectives to tune [default: all]
    collectives: Vec<CollectiveKind>,
    #[command(flatten)]
    rank_args: RankArgs,
    /// How many ranks; several counts may share a table [default: the job's, or 8]
    #[arg(long, value_delimiter = ',')]
    ranks: Vec<usize>,
    /// The smallest size of a rank's larger buffer
    #[arg(short = 'b', long, default_value = "1K", value_parser = size::parse)]
    minbytes: u64,
    /// The largest size
    #[arg(short = 'e', long, default_value = "32M", value_parser = size::parse)]
    maxbytes: u64,
    /// From each size to the next
    #[arg(short = 'f', long, default_value_t = 2, value_parser = clap::value_parser!(u64).range(2..))]
    stepfactor: u64,
    /// The table to write, for MSCCL_TUNING_FILE [default: add to msccl-tuning.json]
    #[arg(short, long)]
    output: Option<PathBuf>,
    /// Also write every timing, as CSV
    #[arg(long, value_name = "FILE")]
    measurements: Option<PathBuf>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

/// One collective at one size: what selection picks today, beside the fastest.
#[derive(Serialize)]
struct Row {
    collective: &'static str,
    ranks: usize,
    bytes: u64,
    best: String,
    best_us: f64,
    default: String,
    default_us: f64,
}

impl Args {
    fn output(&self) -> &Path {
        self.output.as_deref().unwrap_or(Path::new(DEFAULT_TABLE))
    }

    /// The table that this run adds to. Only a file that the user has named is ever replaced.
    fn earlier_table(&self, device: &str) -> Result<Option<TuningTable>, Failure> {
        if self.output.is_some() || !self.output().exists() {
            return Ok(None);
        }
        let problem = match TuningTable::read(DEFAULT_TABLE) {
            Ok(table) if table.device() == device => return Ok(Some(table)),
            Ok(table) => format!("{DEFAULT_TABLE} was measured on {}", table.device()),
            Err(problem) => problem,
        };
        Err(Failure::Usage(format!("{problem}; name the table to write with -o")))
    }
}

struct Results {
    earlier: Option<TuningTable>,
    table: TuningBuilder,
    rows: Vec<Row>,
    csv: String,
}

pub fn run(args: &Args) -> Outcome {
    let sizes =
        std::iter::successors(Some(args.minbytes.max(1)), |size| size.checked_mul(args.stepfactor));
    let sizes: Vec<_> = sizes.take_while(|&size| size <= args.maxbytes).collect();
    if sizes.is_empty() || args.collectives.contains(&CollectiveKind::Custom) {
        return Err(Failure::Usage(
            "there is nothing to tune: give standard collectives, and -b no more than -e".into(),
        ));
    }
    let standard = CollectiveKind::ALL.into_iter().filter(|&kind| kind != CollectiveKind::Custom);
    let kinds: Vec<_> = standard
        .filter(|kind| args.collectives.is_empty() || args.collectives.contains(kind))
        .collect();
    let default_ranks = [ranks::job()?.map_or(8, |job| job.ranks)];
    let options = args.rank_args.options(None)?;
    msccl_base::variables::get("MSCCL_CONFIG").iter().for_each(output::protect);
    if args.measurements.as_deref() == Some(args.output()) {
        return Err(Failure::Usage("cannot write -o and --measurements to one file".into()));
    }

    let (mut results, mut leads) = (None, true);
    for &count in if args.ranks.is_empty() { &default_ranks } else { &args.ranks[..] } {
        let ranks = args.rank_args.start(count, args.maxbytes as usize, &options)?;
        leads = ranks.leads();
        let files = ranks.rigs[0].comm.selector().files();
        files.iter().flat_map(|file| file.schedule.sources().names()).for_each(output::protect);
        args.measurements
            .as_deref()
            .into_iter()
            .chain([args.output()])
            .try_for_each(output::check_free)?;
        let earlier = args.earlier_table(ranks.device().name())?;
        let results = results.get_or_insert_with(|| Results {
            earlier,
            table: TuningBuilder::new(ranks.device().name()),
            rows: Vec::new(),
            csv: "collective,ranks,algorithm,form,protocol,bytes,time_us\n".into(),
        });
        progress::during(&format!("{count} ranks"), |bar| {
            progress::count_to(bar, (kinds.len() * sizes.len()) as u64);
            kinds.iter().try_for_each(|&kind| {
                bar.set_message(kind.name());
                tune(&ranks, kind, &sizes, results, || bar.inc(1))
            })
        })?;
    }
    results.filter(|_| leads).map_or(Ok(()), |results| write(args, results))
}

fn tune(
    ranks: &Ranks,
    kind: CollectiveKind,
    sizes: &[u64],
    results: &mut Results,
    advance: impl Fn(),
) -> Outcome {
    let comm = &ranks.rigs[0].comm;
    let selection: Selection = (comm.selector().select_all(kind, Rank(0), Placement::OutOfPlace))
        .map_err(|it| Failure::Failed(it.to_string()))?;
    let candidates = selection.candidates();
    let form = |it: &Candidate| {
        it.stages().map_or(it.form().to_string(), |stages| format!("{}:{stages}", it.form()))
    };
    let label = |index: usize| {
        let it = &candidates[index];
        format!("{}/{}/{}", it.name, form(it), it.protocol)
    };
    let algorithms = (0..candidates.len()).map(|index| Algorithm::pinned(&selection, index));
    let algorithms = algorithms.collect::<Result<Vec<_>, _>>()?;
    // The latest time of each candidate, and how many times the best that was.
    let mut latest = vec![(0.0, f64::MAX); candidates.len()];
    let mut hopeless = vec![false; candidates.len()];
    let graph = ranks.device().backend() != Backend::Cpu;
    for &bytes in sizes {
        let default = selection
            .choose(bytes, Reach::Expected)
            .map_err(|it| Failure::Failed(it.to_string()))?;
        let mut times = Vec::new();
        for index in (0..candidates.len()).filter(|&index| index == default || !hopeless[index]) {
            let mut trial = Trial::of(&algorithms[index], 0);
            trial.count = ranks::count_within(&trial, bytes);
            if times.is_empty() {
                // Fills the buffers, since a device may be faster on zeros.
                ranks.check(&trial, 0)?;
            }
            let calls = (ROUND_US / latest[index].0).clamp(4.0, 100.0) as usize;
            let timing = Timing { warm_ups: 1, calls, rounds: ROUNDS, graph, chained: true };
            let time = ranks.time(&trial, timing, ranks::slowest)?[0];
            results.table.record(&candidates[index], bytes, time);
            let Candidate { name, protocol, .. } = &candidates[index];
            let name = if name.contains([',', '"']) {
                format!("\"{}\"", name.replace('"', "\"\""))
            } else {
                name.clone()
            };
            let (ranks, form) = (comm.ranks(), form(&candidates[index]));
            results.csv += &format!("{kind},{ranks},{name},{form},{protocol},{bytes},{time:.3}\n");
            times.push((index, time));
        }
        let (best, best_us) =
            times.iter().copied().fold((default, f64::MAX), |a, b| if b.1 < a.1 { b } else { a });
        for (index, time) in times {
            let behind = time / best_us;
            hopeless[index] = behind > HOPELESS && behind > latest[index].1 * 1.2;
            latest[index] = (time, behind);
        }
        let (collective, default_us) = (kind.name(), latest[default].0);
        results.rows.push(Row {
            collective,
            ranks: comm.ranks(),
            bytes,
            best: label(best),
            best_us,
            default: label(default),
            default_us,
        });
        advance();
    }
    Ok(())
}

fn write(args: &Args, Results { earlier, table, rows, csv }: Results) -> Outcome {
    let mut table = table.finish();
    earlier.into_iter().for_each(|it| table.keep_others_of(it));
    output::to_file(args.output(), |out| {
        serde_json::to_writer_pretty(&mut *out, &table)?;
        writeln!(out)
    })?;
    if let Some(path) = &args.measurements {
        output::to_file(path, |out| out.write_all(csv.as_bytes()))?;
    }
    if args.json {
        return output::json(&rows);
    }
    output::to_stdout(|out| {
        writeln!(
            out,
            "collective    ranks   size  best (us)  default  fastest, then the default if it differs"
        )?;
        for Row { collective, ranks, bytes, best, best_us, default, default_us } in &rows {
            let (size, loss) = (size::format(*bytes), 100.0 * (default_us / best_us - 1.0));
            let default = if default == best { String::new() } else { format!("  {default}") };
            writeln!(
                out,
                "{collective:13} {ranks:5} {size:>6} {best_us:10.2} {loss:+7.1}%  {best}{default}"
            )?;
        }
        writeln!(out, "wrote {0}; load it with MSCCL_TUNING_FILE={0}", args.output().display())
    })
}
