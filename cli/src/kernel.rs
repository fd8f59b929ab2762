//! `msccl kernel`: compiles the interpreter for a GPU that need not be present.

use crate::bench::one_or_all;
use crate::failure::{Failure, Outcome};
use crate::{output, progress, ranks};
use msccl_devices::toolchain::{Arch, Compiler, Kernel, Usage};
use msccl_executor::{DataType, ReduceOp};
use msccl_kernels::{KernelSpec, Reduction};
use serde::Serialize;
use std::io::{self, Write};
use std::path::PathBuf;

/// The module that every collective which only copies runs.
const BYTES: (DataType, ReduceOp) = (DataType::U8, ReduceOp::Sum);

/// A type and an op, or `None` for the general module, which every communicator loads at start-up.
type Wanted = Option<(DataType, ReduceOp)>;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl kernel --arch sm_90 --dtype all --op all
  msccl kernel --arch gfx942 -o msccl.co")]
pub struct Args {
    /// sm_70 and later, or an AMD target from gfx906 to gfx1201
    #[arg(long)]
    arch: Arch,
    /// i8, u8, i32, u32, i64, u64, f16, bf16, f32, f64, f8e4m3[ocp|fnuz], f8e5m2[ocp|fnuz] or all
    #[arg(long, value_name = "TYPE", default_value = "f32")]
    dtype: String,
    /// sum, prod, max, min, avg, mulsum or all
    #[arg(long, default_value = "sum")]
    op: String,
    /// Write the cubin or code object here, and leave the cache alone
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Module {
    dtype: &'static str,
    op: &'static str,
    bytes: usize,
    file: String,
    routines: Vec<Usage>,
}

pub fn run(args: &Args) -> Outcome {
    let wanted = wanted(args)?;
    let compiler = Compiler::find(args.arch)?;
    let modules = progress::during(&args.arch.to_string(), |bar| {
        progress::count_to(bar, wanted.len() as u64);
        // Each module keeps about two cores busy.
        let cores = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(2);
        let build = |pair| build(args, compiler, pair).inspect(|_| bar.inc(1));
        let batch = |pairs: &[_]| -> Vec<_> {
            std::thread::scope(|scope| {
                let threads: Vec<_> =
                    pairs.iter().map(|&it| scope.spawn(move || build(it))).collect();
                threads.into_iter().map(|it| it.join().expect("a build does not panic")).collect()
            })
        };
        wanted.chunks(cores).flat_map(batch).collect::<Outcome<Vec<_>>>()
    })?;
    let (arch, compiler) = (args.arch.to_string(), compiler.to_string());
    if args.json {
        return output::json(
            &serde_json::json!({"arch": arch, "compiler": compiler, "modules": modules}),
        );
    }
    output::to_stdout(|out| {
        writeln!(out, "{arch}, by {compiler}")?;
        modules.iter().try_for_each(|module| module.show(out))
    })
}

fn wanted(args: &Args) -> Outcome<Vec<Wanted>> {
    let dtypes = one_or_all(&args.dtype, DataType::ALL, str::parse)?;
    let ops = one_or_all(&args.op, &ranks::OPS.map(|it| it.1), ranks::parse_op)?;
    let mut pairs: Vec<_> =
        dtypes.iter().flat_map(|&dtype| ops.iter().map(move |&op| (dtype, op))).collect();
    match args.output {
        Some(_) if pairs.len() > 1 => {
            return Err(Failure::Usage("-o takes one type and one op, not `all`".into()));
        }
        None if !pairs.contains(&BYTES) => pairs.push(BYTES),
        _ => {}
    }
    Ok(pairs.into_iter().map(Some).chain(args.output.is_none().then_some(None)).collect())
}

fn build(args: &Args, compiler: Compiler, wanted: Wanted) -> Outcome<Module> {
    let special = |(dtype, op): (_, ReduceOp)| KernelSpec::new(dtype, op.reduction(dtype));
    // A job that is recorded loads other modules.
    let record = msccl_base::variables::get("MSCCL_RECORD").is_some_and(|it| !it.trim().is_empty());
    let spec = KernelSpec { record, ..wanted.map_or(KernelSpec::general(), special) };
    if let (Some((dtype, ReduceOp::Avg)), None) = (wanted, &args.output)
        && dtype.is_float()
    {
        // Some rank counts, and custom collectives, average with this module.
        compiler.precompile(&KernelSpec { reduction: Reduction::SaturatedSum, ..spec })?;
    }
    let (Kernel { images, routines }, file) = match &args.output {
        None => compiler.precompile(&spec)?,
        Some(path) => {
            let kernel = compiler.compile(&spec)?;
            output::to_file(path, |out| out.write_all(&kernel.images[0]))?;
            (kernel, path.clone())
        }
    };
    let (dtype, op) =
        wanted.map_or(("any", "any"), |(dtype, op)| (dtype.name(), ranks::op_name(op)));
    let (bytes, file) = (images.iter().map(Vec::len).sum(), file.display().to_string());
    Ok(Module { dtype, op, bytes, file, routines })
}

impl Module {
    fn show(&self, out: &mut dyn Write) -> io::Result<()> {
        let Module { dtype, op, bytes, file, routines } = self;
        writeln!(out, "\n{dtype} {op}: {bytes} bytes in {file}")?;
        let mut rows =
            vec![["ROUTINE", "REGISTERS", "SPILLED", "STACK", "SHARED"].map(String::from)];
        rows.extend(routines.iter().map(|it| {
            let scalars = it.scalar_registers.map(|count| format!(" + {count} scalar"));
            [
                it.routine.to_owned(),
                format!("{}{}", it.registers, scalars.unwrap_or_default()),
                format!("{} B", it.spilled_bytes),
                format!("{} B", it.stack_bytes),
                format!("{} B", it.shared_bytes),
            ]
        }));
        output::table(out, &rows)
    }
}
