//! Each test breaks the wiring in one way, at each of several places in each of many programs.

use super::*;
use msccl_wiring::wired::{
    Batch, Block, Forwarded, Headers, Move, Operand, Place, Scope, Step, Word,
};
use std::sync::LazyLock;

const PLACES: usize = 6;

static WIRINGS: LazyLock<Vec<(String, Wired)>> = LazyLock::new(|| {
    let names = [
        "allreduce_hierarchical",
        "allreduce_allpairs",
        "alltoall_two_step",
        "reduce_tree",
        "broadcast_ring",
    ];
    names.into_iter().flat_map(wirings).collect()
});

/// `mutate` changes the place of the given number, and gives `None` if there is no such place.
fn mutants(mutate: impl Fn(&mut Wired, usize) -> Option<()>) -> Vec<(&'static str, Wired)> {
    let mut mutants = Vec::new();
    for (name, wired) in &*WIRINGS {
        let mutant = |place| {
            let mut mutant = wired.clone();
            mutate(&mut mutant, place).map(|()| (name.as_str(), mutant))
        };
        let all: Vec<_> = (0..).map_while(mutant).collect();
        let stride = all.len().div_ceil(PLACES).max(1);
        mutants.extend(all.into_iter().step_by(stride));
    }
    assert!(mutants.len() >= 20, "only {} mutants", mutants.len());
    mutants
}

/// Every mutant is refused under one of `rules`.
fn refused(rules: &[Rule], mutate: impl Fn(&mut Wired, usize) -> Option<()>) {
    for (name, mutant) in mutants(mutate) {
        let fault = check(mutant).expect_err(name);
        assert!(rules.contains(&fault.rule), "{name}: {fault:?}");
    }
}

/// As [`refused`], and the model shows that such a mutant can do harm.
fn refused_and_harmful(rules: &[Rule], mutate: impl Fn(&mut Wired, usize) -> Option<()>) {
    refused(rules, &mutate);
    assert!(mutants(&mutate).iter().any(|(_, mutant)| model::hazard(mutant).is_some()));
}

/// For a change that is sometimes harmless: what the check lets through, the model must too.
fn refused_unless_safe(mutate: impl Fn(&mut Wired, usize) -> Option<()>) {
    let verdicts = mutants(mutate).into_iter().map(|(name, mutant)| (name, check(mutant)));
    let (passed, refused): (Vec<_>, Vec<_>) = verdicts.partition(|it| it.1.is_ok());
    assert!(refused.len() > passed.len());
    for (name, checked) in passed {
        assert_eq!(model::hazard(checked.unwrap().wired()), None, "{name}");
    }
}

fn blocks(wired: &mut Wired) -> impl Iterator<Item = (Rank, &mut Block)> {
    (0..)
        .map(Rank)
        .zip(&mut wired.ranks)
        .flat_map(|(rank, it)| it.blocks.iter_mut().map(move |it| (rank, it)))
}

fn steps(wired: &mut Wired) -> impl Iterator<Item = &mut Step> {
    blocks(wired).flat_map(|(_, block)| &mut block.steps)
}

fn moves(wired: &mut Wired) -> impl Iterator<Item = &mut Move> {
    wired.ranks.iter_mut().flat_map(|it| &mut it.moves)
}

fn operands(wired: &mut Wired) -> impl Iterator<Item = &mut Operand> {
    wired.ranks.iter_mut().flat_map(|it| &mut it.operands)
}

fn forwarded(wired: &mut Wired) -> impl Iterator<Item = &mut Vec<Forwarded>> {
    let batches =
        wired.ranks.iter_mut().flat_map(|it| &mut it.routes).flat_map(|it| &mut it.batches);
    batches.map(|it| &mut it.chunks).filter(|it| !it.is_empty())
}

/// The block that stores to a word of `rank`, unless a route would be left behind without its store.
fn storer(wired: &mut Wired, rank: Rank, word: u32) -> Option<&mut Block> {
    let Word { rank: from, block, .. } = wired.ranks[rank.index()].words[word as usize];
    let is_near = !wired.paths.between(from, rank).is_network();
    is_near.then(|| &mut wired.ranks[from.index()].blocks[block.index()])
}

#[test]
fn a_credit_is_dropped_at_both_ends() {
    refused_and_harmful(&[Rule::Credit], |wired, place| {
        let (rank, block) = blocks(wired).filter(|it| !it.1.credit_waits.is_empty()).nth(place)?;
        let word = block.credit_waits.remove(place % block.credit_waits.len());
        storer(wired, rank, word)
            .into_iter()
            .for_each(|it| it.credits.retain(|it| it.rank != rank));
        Some(())
    });
}

#[test]
fn a_credit_is_never_given() {
    refused_and_harmful(&[Rule::Credit, Rule::Route], |wired, place| {
        blocks(wired).filter(|it| !it.1.credits.is_empty()).nth(place)?.1.credits.pop().map(drop)
    });
}

#[test]
fn two_ranks_that_talk_swap_no_headers() {
    refused(&[Rule::Credit, Rule::Handshake], |wired, place| {
        let message = wired.messages.get(place)?;
        let pair = [message.from.at.rank, message.to.at.rank];
        pair.into_iter().for_each(|rank| {
            wired.ranks[rank.index()].peers.retain(|it| *it == rank || !pair.contains(it))
        });
        Some(())
    });
}

#[test]
fn a_header_is_awaited_and_never_sent() {
    refused(&[Rule::Handshake], |wired, place| wired.ranks.get_mut(place)?.peers.pop().map(drop));
}

#[test]
fn a_step_passes_data_on_before_the_peers_are_heard() {
    refused(&[Rule::Handshake], |wired, place| {
        let step = steps(wired).filter(|it| it.awaits_headers != Headers::None).nth(place);
        step.map(|it| it.awaits_headers = Headers::None)
    });
}

#[test]
fn a_step_passes_on_what_has_crossed_the_network_before_the_far_peers_are_heard() {
    refused(&[Rule::Handshake], |wired, place| {
        let paths = wired.paths.clone();
        let far = (0..).map(Rank).zip(&mut wired.ranks).filter(|(rank, body)| {
            body.peers.iter().any(|&it| it != *rank && paths.between(it, *rank).is_network())
        });
        let steps = far.flat_map(|it| &mut it.1.blocks).flat_map(|it| &mut it.steps);
        let step = steps.filter(|it| it.awaits_headers == Headers::All).nth(place)?;
        step.awaits_headers = Headers::OfArenaPeers;
        Some(())
    });
}

#[test]
fn a_flag_is_dropped_at_both_ends() {
    refused_and_harmful(&[Rule::Flag], |wired, place| {
        let steps =
            blocks(wired).flat_map(|(rank, it)| it.steps.iter_mut().map(move |it| (rank, it)));
        let (rank, step) = steps.filter(|it| !it.1.waits.is_empty()).nth(place)?;
        let wait = step.waits.remove(place % step.waits.len());
        if let Some(block) = storer(wired, rank, wait.word) {
            block.steps[wait.step as usize].signals.retain(|it| it.rank != rank);
        }
        Some(())
    });
}

#[test]
fn a_flag_is_never_raised() {
    refused_and_harmful(&[Rule::Flag, Rule::Route], |wired, place| {
        steps(wired).filter(|it| !it.signals.is_empty()).nth(place)?.signals.pop().map(drop)
    });
}

#[test]
fn two_blocks_share_a_word() {
    refused_and_harmful(&[Rule::Flag, Rule::Route], |wired, place| {
        let signal =
            steps(wired).flat_map(|it| &mut it.signals).filter(|it| it.word > 0).nth(place)?;
        signal.word -= 1;
        Some(())
    });
}

#[test]
fn a_wait_is_for_another_step() {
    refused_unless_safe(|wired, place| {
        steps(wired).flat_map(|it| &mut it.waits).nth(place).map(|wait| wait.step ^= 1)
    });
}

#[test]
fn a_fence_is_dropped() {
    refused_and_harmful(&[Rule::Fence], |wired, place| {
        steps(wired)
            .filter(|it| it.release != Scope::None)
            .nth(place)
            .map(|it| it.release = Scope::None)
    });
}

#[test]
fn a_scope_is_narrowed() {
    refused_and_harmful(&[Rule::Fence], |wired, place| {
        steps(wired)
            .filter(|it| it.release == Scope::System)
            .nth(place)
            .map(|it| it.release = Scope::Device)
    });
}

#[test]
fn a_slot_is_shared() {
    refused_and_harmful(&[Rule::Slots], |wired, place| {
        wired.messages.iter_mut().filter(|it| it.slot > 0).nth(place).map(|it| it.slot -= 1)
    });
}

#[test]
fn an_outbox_slot_is_shared() {
    refused_and_harmful(&[Rule::Slots], |wired, place| {
        let slots = wired.messages.iter_mut().flat_map(|it| &mut it.outbox_slot);
        slots.filter(|it| **it > 0).nth(place).map(|slot| *slot -= 1)
    });
}

#[test]
fn too_little_is_reserved() {
    refused(&[Rule::Slots], |wired, place| {
        let footprint = &mut wired.footprint;
        let reserved = [&mut footprint.slots, &mut footprint.blocks];
        reserved.into_iter().filter(|it| **it > 0).nth(place).map(|it| *it -= 1)
    });
}

#[test]
fn a_message_changes_its_protocol() {
    refused_unless_safe(|wired, place| {
        let message = wired.messages.get_mut(place)?;
        message.protocol =
            if message.protocol == Protocol::Ll { Protocol::Simple } else { Protocol::Ll };
        Some(())
    });
}

#[test]
fn ll128_is_used_where_lines_break() {
    let paths =
        Paths::new([0; RANKS], Path::Peer { whole_lines: false, coherent: true }, Path::IDEAL);
    let wired = wire(
        &variant("allreduce_ring", Form::Staged, None),
        Protocol::Ll128,
        &Paths::one_host(RANKS),
    );
    assert_eq!(check(Wired { paths, ..wired }).unwrap_err().rule, Rule::Path);
}

#[test]
fn two_receives_swap_their_messages() {
    refused(&[Rule::Moves], |wired, place| {
        let messages = &mut wired.messages;
        let alike = |&it: &usize| {
            let [one, other] = [it - 1, it].map(|it| {
                (messages[it].from.at.rank, messages[it].to.at.rank, messages[it].chunks)
            });
            one == other
        };
        let later = (1..messages.len()).filter(alike).nth(place)?;
        let ends = (messages[later - 1].to, messages[later].to);
        (messages[later].to, messages[later - 1].to) = ends;
        for operand in &mut wired.ranks[ends.0.at.rank.index()].operands {
            if let Place::Message { index, .. } = &mut operand.place
                && (later - 1..=later).contains(&(*index as usize))
            {
                *index = 2 * later as u32 - 1 - *index;
            }
        }
        Some(())
    });
}

#[test]
fn the_proxy_loses_or_misplaces_a_chunk() {
    refused_and_harmful(&[Rule::Route], |wired, place| {
        forwarded(wired).nth(place)?.pop().map(drop)
    });
    refused_and_harmful(&[Rule::Route], |wired, place| {
        forwarded(wired).nth(place).map(|it| it[0].inbox_slot += 1)
    });
    refused(&[Rule::Route], |wired, place| {
        forwarded(wired).nth(place).map(|it| it[0].position += 1)
    });
}

#[test]
fn the_proxy_loses_misplaces_or_awaits_the_wrong_lines() {
    fn batches(wired: &mut Wired) -> impl Iterator<Item = &mut Batch> {
        wired.ranks.iter_mut().flat_map(|it| &mut it.line_routes).flat_map(|it| &mut it.batches)
    }
    refused_and_harmful(&[Rule::Route], |wired, place| {
        batches(wired).nth(place)?.chunks.pop().map(drop)
    });
    refused_and_harmful(&[Rule::Route], |wired, place| {
        batches(wired).nth(place).map(|it| it.chunks[0].inbox_slot += 1)
    });
    refused_and_harmful(&[Rule::Route], |wired, place| {
        batches(wired).nth(place).map(|it| it.step += 1)
    });
    refused(&[Rule::Route], |wired, place| {
        let routes = wired.ranks.iter_mut().flat_map(|it| &mut it.line_routes);
        routes.filter(|it| it.batches.len() > 1).nth(place).map(|it| it.batches.swap(0, 1))
    });
}

#[test]
fn a_move_misstates_its_data() {
    refused(&[Rule::Values], |wired, place| {
        moves(wired).nth(place).map(|it| it.completes_sum ^= true)
    });
    refused(&[Rule::Values, Rule::Route], |wired, place| {
        moves(wired).nth(place).map(|it| it.position += 1)
    });
    refused(&[Rule::Values], |wired, place| {
        moves(wired).filter(|it| !it.unseen).nth(place).map(|it| it.unseen = true)
    });
    refused(&[Rule::Values], |wired, place| {
        operands(wired).filter(|it| it.fresh).nth(place).map(|it| it.fresh = false)
    });
    refused(&[Rule::Values], |wired, place| {
        operands(wired).filter(|it| it.summed).nth(place).map(|it| it.summed = false)
    });
}

#[test]
fn the_proxy_and_the_interpreter_differ_on_a_copy() {
    refused(&[Rule::ZeroCopy], |wired, place| {
        operands(wired).nth(place).map(|it| it.zero_copy ^= true)
    });
    refused(&[Rule::ZeroCopy], |wired, place| {
        forwarded(wired).flat_map(|it| &mut it[0].target).nth(place).map(|it| it.is_output = false)
    });
}
