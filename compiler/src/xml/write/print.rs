//! Prints a document in the narrow form that upstream's tokenizer takes: no declaration, one tag a
//! line, single spaces, double quotes and plain decimals.

use super::{Document, Link, Op, Target, Tb, units_per_buffer};
use crate::xml::UNBOUNDED_BYTES;
use crate::xml::step_type::buffer_letter;
use crate::{Buffer, Placement, Slot};
use std::fmt::{self, Display, Formatter};

/// The most that MSCCL keeps of a name.
const NAME_CHARS: usize = 63;

impl Display for Document {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_algo(f)?;
        let shape = &self.header.shape;
        for (rank, gpu) in shape.all_ranks().zip(&self.gpus) {
            let (input, output) = (shape.input_chunks(rank), shape.output_chunks(rank));
            write!(f, r#"  <gpu id="{rank}" i_chunks="{input}" o_chunks="{output}""#)?;
            writeln!(f, r#" s_chunks="{}">"#, gpu.scratch_chunks)?;
            gpu.blocks.iter().enumerate().try_for_each(|(id, block)| write_block(f, id, block))?;
            writeln!(f, "  </gpu>")?;
        }
        writeln!(f, "</algo>")
    }
}

impl Document {
    fn write_algo(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (shape, kind) = (&self.header.shape, self.header.shape.collective.kind());
        let blocks = self.gpus.iter().flat_map(|gpu| &gpu.blocks);
        let channels = blocks.map(|block| block.channel.0 + 1).max().unwrap_or(1);
        let serves = |placement| u8::from(self.placements.contains(&placement));
        let (min_bytes, max_bytes) = self.size_attributes();
        let attributes: [(&str, &dyn Display); 10] = [
            ("name", &self.name()),
            ("proto", &self.header.protocol),
            ("nchannels", &channels),
            ("nchunksperloop", &(shape.loop_chunks() / units_per_buffer(shape))),
            ("ngpus", &shape.ranks),
            ("coll", &self.target.collective_name(kind).unwrap_or(kind.name())),
            ("inplace", &serves(Placement::InPlace)),
            ("outofplace", &serves(Placement::OutOfPlace)),
            ("minBytes", &min_bytes),
            ("maxBytes", &max_bytes),
        ];
        f.write_str("<algo")?;
        attributes.iter().try_for_each(|(name, value)| write!(f, r#" {name}="{value}""#))?;
        // Upstream passes over an attribute that it does not know.
        if let Some(root) = shape.collective.root() {
            write!(f, r#" root="{root}""#)?;
        }
        f.write_str(">\n")
    }

    fn name(&self) -> String {
        let name = self.header.name.chars();
        if self.target == Target::Native {
            let printable: String = name.map(|it| if it.is_control() { ' ' } else { it }).collect();
            return quick_xml::escape::escape(printable).into_owned();
        }
        // Upstream decodes no entities, and MSCCL runs a routine of its own for the name `2D`.
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "_-.,()".contains(it);
        let plain: String =
            name.map(|it| if is_plain(it) { it } else { '_' }).take(NAME_CHARS).collect();
        if ["", "2D"].contains(&&*plain) { format!("schedule{plain}") } else { plain }
    }

    /// MSCCL's range leaves out its upper end, and only RCCL's own selector takes 0 for none.
    fn size_attributes(&self) -> (u64, u64) {
        let (sizes, units) = (self.header.sizes, u64::from(units_per_buffer(&self.header.shape)));
        let max = match (sizes.max, self.target) {
            (None, Target::Native) => 0,
            (None, _) => UNBOUNDED_BYTES,
            (Some(max), Target::Msccl) => max.saturating_add(1),
            (Some(max), _) => (max / units).max(1),
        };
        (sizes.min.div_ceil(units).min(UNBOUNDED_BYTES), max.min(UNBOUNDED_BYTES))
    }
}

fn write_block(f: &mut Formatter<'_>, id: usize, block: &Tb) -> fmt::Result {
    let peer = |link: Option<Link>| link.map_or(-1, |link| i32::from(link.peer.0));
    let (send, receive, channel) = (peer(block.send), peer(block.receive), block.channel);
    writeln!(f, r#"    <tb id="{id}" send="{send}" recv="{receive}" chan="{channel}">"#)?;
    block.steps.iter().enumerate().try_for_each(|(position, op)| write_step(f, position, op))?;
    writeln!(f, "    </tb>")
}

fn write_step(f: &mut Formatter<'_>, position: usize, op: &Op) -> fmt::Result {
    let side = |slot: Option<Slot>, filler| match slot {
        Some(slot) => (buffer_letter(slot.buffer), i64::from(slot.offset)),
        None => (buffer_letter(filler), -1),
    };
    let (source, source_offset) = side(op.source, Buffer::Input);
    let (destination, destination_offset) = side(op.destination, Buffer::Output);
    let (block, step) = op.dependency.map_or((-1, -1), |(block, step)| (block as i64, step as i64));
    write!(f, r#"      <step s="{position}" type="{}""#, op.kind.name())?;
    write!(f, r#" srcbuf="{source}" srcoff="{source_offset}""#)?;
    write!(f, r#" dstbuf="{destination}" dstoff="{destination_offset}" cnt="{}""#, op.count)?;
    writeln!(f, r#" depid="{block}" deps="{step}" hasdep="{}"/>"#, u8::from(op.publishes))
}
