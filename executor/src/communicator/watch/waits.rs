//! Turns the notes that a waiting kernel leaves in host memory into which call waits, for whom, and for how
//! long.

use super::Signature;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// Processes take turns on a shared GPU, so a wait that goes on may leave no note for a while.
const MEMORY: Duration = Duration::from_secs(1);

/// A call's signature, and how many collectives had started by then.
pub(super) type CallId = (Signature, u64);

pub(super) struct Wait {
    pub waited: Duration,
    seen: Instant,
    /// How often it was noted after the peer was known to be gone.
    pub outlasted: u32,
}

#[derive(Default)]
pub(super) struct Waits {
    pub call: CallId,
    pub by_peer: BTreeMap<usize, Wait>,
    /// Whether the log has told of this wait.
    pub logged: bool,
}

impl Waits {
    /// Takes the latest notes: for some peers, how long the call has waited for each.
    pub fn update(&mut self, call: CallId, notes: &[(usize, Duration)]) {
        let now = Instant::now();
        if std::mem::replace(&mut self.call, call) != call {
            (self.by_peer, self.logged) = Default::default();
        }
        for &(peer, waited) in notes {
            let wait = self.by_peer.entry(peer).or_insert(Wait { waited, seen: now, outlasted: 0 });
            (wait.waited, wait.seen) = (waited, now);
        }
        self.by_peer.retain(|_, wait| now - wait.seen < MEMORY);
    }

    pub fn longest(&self) -> Duration {
        self.by_peer.values().map(|it| it.waited).max().unwrap_or_default()
    }
}

/// Such as `ranks 1-3, 7 on a; rank 8 on b`. Past a few hosts it counts the rest.
pub(super) fn name_ranks<'a>(
    ranks: impl Iterator<Item = usize>,
    host_of: impl Fn(usize) -> &'a str,
) -> String {
    const MOST_HOSTS: usize = 8;
    let mut hosts: Vec<(&str, Vec<usize>)> = Vec::new();
    for rank in ranks {
        match hosts.iter_mut().rev().find(|it| it.0 == host_of(rank)) {
            Some((_, ranks)) => ranks.push(rank),
            None => hosts.push((host_of(rank), vec![rank])),
        }
    }
    let name = |(host, ranks): &(&str, Vec<usize>)| {
        let range = |run: &[usize]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        let ranges: Vec<_> = ranks.chunk_by(|a, b| a + 1 == *b).map(range).collect();
        format!("rank{} {} on {host}", if ranks.len() > 1 { "s" } else { "" }, ranges.join(", "))
    };
    let more = (hosts.len() > MOST_HOSTS)
        .then(|| format!("ranks on {} more hosts", hosts.len() - MOST_HOSTS));
    hosts.iter().take(MOST_HOSTS).map(name).chain(more).collect::<Vec<_>>().join("; ")
}

#[cfg(test)]
mod tests {
    use super::name_ranks;

    #[test]
    fn ranks_are_named_by_host_in_ranges() {
        let hosts: Vec<_> = (0..12).map(|host| format!("n{host}")).collect();
        let name = |ranks: &[usize]| name_ranks(ranks.iter().copied(), |rank| &hosts[rank / 8]);
        assert_eq!(name(&[1, 2, 3, 7, 8]), "ranks 1-3, 7 on n0; rank 8 on n1");
        assert!(
            name(&(0..96).collect::<Vec<_>>())
                .ends_with("ranks 56-63 on n7; ranks on 4 more hosts")
        );
    }
}
