//! The cases of a sweep. A case says which fault is injected at which write, and has a name that can be parsed back.

use std::{fmt, str::FromStr};

use operator_core::Verb;

use crate::{
    error::Error,
    proxy::{
        faults::Fault,
        requests::{Request, Requests},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mishap {
    CrashBefore,
    CrashAfter,
    LostReply,
    Failover,
}

impl Mishap {
    pub(super) const ALL: [Self; 4] = [Self::CrashBefore, Self::CrashAfter, Self::LostReply, Self::Failover];

    /// The proxy fault that catches the write or its reply. For a crash, the fault holds the write or the reply until
    /// the sweep has killed the replica.
    pub(super) fn fault(self) -> Fault {
        match self {
            Self::CrashBefore => Fault::Stall,
            Self::CrashAfter | Self::Failover => Fault::StallReply,
            Self::LostReply => Fault::LoseReply,
        }
    }

    pub(super) fn describe(self, replica: usize, write: &str) -> String {
        match self {
            Self::CrashBefore => {
                format!("replica {replica} crashes just before `{write}`, and a new one starts")
            }
            Self::CrashAfter => {
                format!("replica {replica} crashes just after `{write}`, and a new one starts")
            }
            Self::LostReply => format!("the reply to `{write}` is lost"),
            Self::Failover => format!(
                "replica {replica} crashes just after `{write}`, and a standby whose watches lag takes over"
            ),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::CrashBefore => "crash-before",
            Self::CrashAfter => "crash-after",
            Self::LostReply => "lost-reply",
            Self::Failover => "failover",
        }
    }
}

/// Identifies a write so that it can be found again in another run of the scenario, however concurrent hooks
/// interleave.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Aim {
    verb: Verb,
    resource: String,
    /// The object as `namespace/name`, or only its name if it is in the cluster's own namespace. `None` matches any
    /// object.
    object: Option<String>,
    /// Which of the writes with this verb, resource and object is meant, counted from 1.
    pub(super) turn: usize,
}

impl Aim {
    /// Returns two aims for each of `writes`: one with the object's name, and one without. The second is a fallback for
    /// objects whose names differ on every run.
    pub(super) fn at_each(writes: &[Request], usual_namespace: &str) -> Vec<[Self; 2]> {
        let aims = writes.iter().enumerate().map(|(position, write)| {
            let object = write.name.as_ref().map(|name| match write.namespace.as_deref() {
                Some(namespace) if namespace != usual_namespace => format!("{namespace}/{name}"),
                _ => name.clone(),
            });
            [object, None].map(|object| {
                let aim = Self { verb: write.verb, resource: write.resource.clone(), object, turn: 0 };
                let requests = aim.requests();
                Self {
                    turn: writes.iter().take(position + 1).filter(|write| requests.include(write)).count(),
                    ..aim
                }
            })
        });
        aims.collect()
    }

    pub(super) fn requests(&self) -> Requests {
        let requests = Requests::exactly(self.verb, &self.resource);
        self.object.iter().fold(requests, |requests, object| requests.named(object))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Case {
    pub(super) mishap: Mishap,
    pub(super) aim: Aim,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Aim { verb, resource, object, turn } = &self.aim;
        write!(f, "{} {verb} {resource} {} {turn}", self.mishap.name(), object.as_deref().unwrap_or("*"))
    }
}

impl FromStr for Case {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        const VERBS: [Verb; 5] =
            [Verb::Create, Verb::Update, Verb::Patch, Verb::Delete, Verb::DeleteCollection];
        let parse = || {
            let [mishap, verb, resource, object, turn] =
                Vec::from_iter(text.split_whitespace()).try_into().ok()?;
            let aim = Aim {
                verb: VERBS.into_iter().find(|known| known.to_string() == verb)?,
                resource: resource.to_owned(),
                object: (object != "*").then(|| object.to_owned()),
                turn: turn.parse().ok().filter(|turn| *turn > 0)?,
            };
            Some(Self { mishap: Mishap::ALL.into_iter().find(|known| known.name() == mishap)?, aim })
        };
        parse().ok_or_else(|| {
            Error(format!("{text:?} is not a case of a sweep. Copy one from a failure, as in `crash-after patch claims/status a 1`"))
        })
    }
}
