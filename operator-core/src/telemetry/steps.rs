//! What one run of a hook has read and written, in a bounded number of lines.

use std::{fmt, sync::Arc};

use super::trace::cut;
use crate::types::{KindInfo, ObjectKey};

/// A run keeps only this many lines in each category of [`Steps`].
const MAX_LINES: usize = 20;
pub(super) const LONGEST_LINE: usize = 500;
const LONGEST_FIELD: usize = 200;

#[derive(Clone, Debug, Default)]
pub(crate) struct Steps {
    pub(crate) read: TraceLines,
    pub(crate) wrote: TraceLines,
    /// The writes that would have changed nothing.
    pub(crate) skipped: TraceLines,
    /// Events, topics and calls to outside systems.
    pub(crate) other: TraceLines,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct TraceLines {
    pub(crate) lines: Vec<TraceLine>,
    /// How many lines were dropped.
    pub(crate) more: u32,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct TraceLine {
    /// It is empty if the kind and the key say it all, so that the usual read allocates nothing.
    text: Box<str>,
    pub(crate) kind: Option<Arc<KindInfo>>,
    /// Present if the line is about one object.
    pub(crate) key: Option<ObjectKey>,
    /// The member cluster that the object is in, if that is not the cluster of the run's key.
    pub(crate) member: Option<Arc<str>>,
    /// How many objects a read has found, if that is known.
    pub(crate) found: Option<u32>,
    /// The names of the fields that a write has set.
    pub(crate) fields: Box<[Box<str>]>,
}

impl TraceLine {
    pub(crate) fn saying(text: &str) -> Self {
        Self { text: cut(text, LONGEST_LINE).into(), ..Self::default() }
    }

    /// Says which kind, and perhaps which object, the line is about.
    pub(crate) fn about(self, kind: &Arc<KindInfo>, key: Option<&ObjectKey>) -> Self {
        Self { kind: Some(kind.clone()), key: key.cloned(), ..self }
    }

    pub(crate) fn naming(kind: &Arc<KindInfo>, key: &ObjectKey) -> Self {
        Self::default().about(kind, Some(key))
    }

    pub(crate) fn within(self, member: Option<Arc<str>>) -> Self {
        Self { member, ..self }
    }

    pub(crate) fn setting(self, fields: Vec<String>) -> Self {
        Self { fields: fields.iter().map(|name| cut(name, LONGEST_FIELD).into()).collect(), ..self }
    }

    pub(crate) fn finding(self, count: Option<usize>) -> Self {
        Self { found: count.map(|count| count.try_into().unwrap_or(u32::MAX)), ..self }
    }

    /// An estimate of the line's size in memory, in bytes.
    pub(super) fn weight(&self) -> usize {
        let key = self.key.as_ref().map_or(0, |key| key.as_str().len() + 16);
        size_of::<Self>()
            + self.text.len()
            + key
            + self.fields.iter().map(|name| name.len() + 32).sum::<usize>()
    }

    fn kind_name(&self) -> Option<&str> {
        self.kind.as_ref().map(|kind| &*kind.kind)
    }
}

impl fmt::Display for TraceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind.as_ref().zip(self.key.as_ref()).filter(|_| self.text.is_empty()) {
            Some((kind, key)) => write!(f, "{} {}", kind.kind, cut(&key.to_string(), LONGEST_LINE))?,
            None => f.write_str(&self.text)?,
        }
        self.member.iter().try_for_each(|member| write!(f, " in the cluster {member}"))
    }
}

impl TraceLines {
    /// When the list is full, drops the oldest line of the kind that has the most. So the statuses of a hundred Routes
    /// do not hide the one write of a ConfigMap.
    pub(crate) fn push(&mut self, line: TraceLine) {
        if self.lines.len() == MAX_LINES {
            let count = |kind| self.lines.iter().filter(|other| other.kind_name() == kind).count();
            let crowded = match count(line.kind_name()) {
                alike if alike * 2 >= MAX_LINES => line.kind_name(),
                _ => self.lines.iter().map(TraceLine::kind_name).max_by_key(|kind| count(*kind)).flatten(),
            };
            let oldest = self.lines.iter().position(|other| other.kind_name() == crowded);
            self.lines.remove(oldest.unwrap_or(0));
            self.more = self.more.saturating_add(1);
        }
        // Most runs have one or two lines, and a `Vec` would start with room for four.
        self.lines.reserve_exact(usize::from(self.lines.len() < 2));
        self.lines.push(line);
    }

    /// Like [`push`](Self::push), but the same read is listed once, with what it found first.
    pub(crate) fn push_read(&mut self, line: TraceLine) {
        let is_same = |known: &&mut TraceLine| {
            (&known.key, &known.text, &known.member, known.kind_name())
                == (&line.key, &line.text, &line.member, line.kind_name())
        };
        match self.lines.iter_mut().find(is_same) {
            Some(known) => known.found = known.found.or(line.found),
            None => self.push(line),
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{ConfigMap, Pod};

    use super::*;

    #[test]
    fn many_lines_of_one_kind_never_hide_another_kind() {
        let (mut all, key) =
            (TraceLines::default(), |number: usize| ObjectKey::new(None, &number.to_string()));
        all.push(TraceLine::naming(&KindInfo::of::<ConfigMap>(), &key(0)));
        (0..100).for_each(|number| all.push(TraceLine::naming(&KindInfo::of::<Pod>(), &key(number))));
        all.push(TraceLine::saying("last"));
        let lines = Vec::from_iter(all.lines.iter().map(ToString::to_string));
        assert_eq!(
            [&lines[0], &lines[1], &lines[18], &lines[19]],
            ["ConfigMap 0", "Pod 82", "Pod 99", "last"]
        );
        assert_eq!(all.more, 82);
    }
}
