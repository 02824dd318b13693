//! Finds the cheapest order: among all trees for a few inputs, and greedily for many.
//!
//! A cost counts the rows that are built, probed and made, and the bytes that cross the network, less what
//! runtime filters spare the joins below. An order with fewer cross products always wins.

use super::graph::{Set, Tree, is_within};
use super::model::Model;

const MOST_FOR_ALL_TREES: usize = 12;
/// In units of probing one row.
const BUILD_COST: f64 = 4.0;
const PAIR_COST: f64 = 0.2;
const COST_PER_BYTE_MADE: f64 = 1.0 / 32.0;
const COST_PER_BYTE_SENT: f64 = 1.0 / 8.0;
/// However strong its runtime filter, a probe side is taken to cost this share of its rows.
const LEAST_PROBED_SHARE: f64 = 0.2;

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(super) struct Cost {
    pub cross_products: u32,
    pub work: f64,
}

/// A join of `set` in some order.
#[derive(Clone, Copy)]
pub(super) struct Joined {
    set: Set,
    rows: f64,
    row_bytes: f64,
    pub cost: Cost,
    /// The part of that work that shrinks with the rows, if a filter from a join above removes some.
    avoidable: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Link {
    Keys,
    Condition,
    Nothing,
}

pub(super) struct Search<'a> {
    pub model: &'a Model,
    pub workers: f64,
    pub broadcast_bytes: f64,
}

impl Search<'_> {
    fn sized(&self, set: Set) -> Joined {
        Joined {
            set,
            rows: self.model.rows(set),
            row_bytes: self.model.row_bytes(set),
            cost: Cost::default(),
            avoidable: 0.0,
        }
    }

    /// What connects the two sides. `None` if they cannot be joined this way round.
    fn link(&self, left: Set, right: Set) -> Option<Link> {
        let graph = &self.model.graph;
        let attachment = |set: Set| {
            graph.inputs[set.trailing_zeros() as usize]
                .attachment
                .as_ref()
                .filter(|_| set.is_power_of_two())
        };
        if attachment(left).is_some() {
            return None;
        } else if let Some(attachment) = attachment(right) {
            return is_within(attachment.needs, left).then_some(Link::Keys);
        } else if self
            .model
            .classes
            .iter()
            .any(|class| class.set & left != 0 && class.set & right != 0)
        {
            return Some(Link::Keys);
        }
        let new = graph.conditions.iter().filter(|it| {
            is_within(it.needs, left | right) && it.needs & left != 0 && it.needs & right != 0
        });
        let links = new.map(|condition| match &condition.sides {
            Some([(_, a), (_, b)])
                if [(a, b), (b, a)]
                    .iter()
                    .any(|(a, b)| is_within(**a, left) && is_within(**b, right)) =>
            {
                Link::Keys
            }
            _ => Link::Condition,
        });
        Some(links.min().unwrap_or(Link::Nothing))
    }

    /// `made`, with the cost of making it from these sides.
    fn costed(&self, left: &Joined, right: &Joined, link: Link, made: &Joined) -> Joined {
        let (build, probe) = if left.rows <= right.rows { (left, right) } else { (right, left) };
        let filtered = self.model.share_with_key(build.set, build.rows, probe.set);
        let probed_share = match link {
            Link::Keys => (made.rows / probe.rows).max(filtered.unwrap_or(0.0)),
            Link::Condition | Link::Nothing => 1.0,
        };
        let probed_share = probed_share.clamp(LEAST_PROBED_SHARE, 1.0);
        let probed_rows = probe.rows * probed_share;
        let spared = filtered.map_or(0.0, |_| probe.avoidable * (1.0 - probed_share));

        let matching =
            if link == Link::Keys { probed_rows } else { build.rows * probe.rows * PAIR_COST };
        let build_bytes = build.rows * build.row_bytes;
        let partitioned = build_bytes + probed_rows * probe.row_bytes;
        let sent = if build_bytes <= self.broadcast_bytes {
            partitioned.min(build_bytes * self.workers)
        } else {
            partitioned
        };
        let making = made.rows * (1.0 + made.row_bytes * COST_PER_BYTE_MADE);
        let own = build.rows * BUILD_COST + matching + making + sent * COST_PER_BYTE_SENT;
        let cost = Cost {
            cross_products: left.cost.cross_products
                + right.cost.cross_products
                + u32::from(link == Link::Nothing),
            work: left.cost.work + right.cost.work + own - spared,
        };
        let sending_probes = if sent == partitioned { sent - build_bytes } else { 0.0 };
        Joined { cost, avoidable: making + sending_probes * COST_PER_BYTE_SENT, ..*made }
    }

    pub fn of_tree(&self, tree: &Tree) -> Joined {
        match tree {
            Tree::Input(place) => self.sized(1 << place),
            Tree::Join(left, right) => {
                let (left, right) = (self.of_tree(left), self.of_tree(right));
                let made = self.sized(left.set | right.set);
                let link = self.link(left.set, right.set).unwrap_or(Link::Keys);
                self.costed(&left, &right, link, &made)
            }
        }
    }

    pub fn best(&self) -> Option<Tree> {
        if self.model.graph.inputs.len() <= MOST_FOR_ALL_TREES {
            self.best_of_all()
        } else {
            self.greedy()
        }
    }

    fn best_of_all(&self) -> Option<Tree> {
        let all = self.model.graph.all() as usize;
        // By set: its best join, and the left side of that.
        let mut best: Vec<Option<(Joined, usize)>> = vec![None; all + 1];
        for set in 1..=all {
            let made = self.sized(set as Set);
            let mut found = set.is_power_of_two().then_some((made, 0));
            let lefts = std::iter::successors(Some(set), |left| Some(left.wrapping_sub(1) & set));
            for left in lefts.skip(1).take_while(|left| *left != 0) {
                let right = set ^ left;
                // Only an attached input cares which side it is on.
                let Some(((a, _), (b, _))) =
                    best[left].zip(best[right]).filter(|_| left < right || right.is_power_of_two())
                else {
                    continue;
                };
                let Some(link) = self.link(a.set, b.set) else { continue };
                let joined = self.costed(&a, &b, link, &made);
                if found.is_none_or(|(known, _)| joined.cost < known.cost) {
                    found = Some((joined, left));
                }
            }
            best[set] = found;
        }
        tree_of(all, &best)
    }

    /// Makes the join with the fewest rows, again and again.
    fn greedy(&self) -> Option<Tree> {
        let mut parts: Vec<_> = (0..self.model.graph.inputs.len())
            .map(|place| ((1 as Set) << place, Tree::Input(place)))
            .collect();
        let mut known_rows = std::collections::HashMap::new();
        while parts.len() > 1 {
            let pairs =
                (0..parts.len()).flat_map(|left| (0..parts.len()).map(move |right| (left, right)));
            let linked = pairs.filter(|(left, right)| left != right).filter_map(|(left, right)| {
                Some((self.link(parts[left].0, parts[right].0)?, left, right))
            });
            let linked: Vec<_> = linked.collect();
            let closest = linked.iter().map(|(link, ..)| *link).min()?;
            let sized =
                linked.into_iter().filter(|(link, ..)| *link == closest).map(|(_, left, right)| {
                    let set = parts[left].0 | parts[right].0;
                    (*known_rows.entry(set).or_insert_with(|| self.model.rows(set)), left, right)
                });
            let (_, left, right) = sized.min_by(|a, b| a.0.total_cmp(&b.0))?;
            let (right_set, right_tree) = parts[right].clone();
            let (set, tree) = &mut parts[left];
            *set |= right_set;
            *tree = Tree::Join(Box::new(tree.clone()), Box::new(right_tree));
            parts.remove(right);
        }
        parts.pop().map(|(_, tree)| tree)
    }
}

fn tree_of(set: usize, best: &[Option<(Joined, usize)>]) -> Option<Tree> {
    Some(match best[set]?.1 {
        0 => Tree::Input(set.trailing_zeros() as usize),
        left => Tree::Join(Box::new(tree_of(left, best)?), Box::new(tree_of(set ^ left, best)?)),
    })
}
