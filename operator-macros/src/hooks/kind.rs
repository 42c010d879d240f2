//! The kinds of hook: what each is called, takes and returns.

use syn::Attribute;

use crate::options::{Known, SELECTION, Takes};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HookKind {
    OnElected,
    OnInit,
    Reconcile,
    ReconcileAll,
    Finalize,
    OnGone,
    WhileLeading,
    WhileRunning,
}

use HookKind::*;

const BACKOFF: &[Known] = &[("backoff", Takes::Duration), ("max_backoff", Takes::Duration)];
const TIMEOUT: &[Known] = &[("timeout", Takes::Duration)];
const SCHEDULE: &[Known] = &[
    ("concurrency", Takes::Count),
    ("every", Takes::Duration),
    ("changes", Takes::Parts),
    ("gates_readiness", Takes::Nothing),
];
const GROUPING: &[Known] =
    &[("group_by", Takes::Function), ("debounce", Takes::Delay), ("max_wait", Takes::Delay)];

impl HookKind {
    /// The attribute may be written with a path, as in `#[operator_core::reconcile]`.
    pub(super) fn of(attribute: &Attribute) -> Option<Self> {
        let name = &attribute.path().segments.last()?.ident;
        [OnElected, OnInit, Reconcile, ReconcileAll, Finalize, OnGone, WhileLeading, WhileRunning]
            .into_iter()
            .find(|kind| name == kind.name())
    }

    /// The name of the attribute, of the trait's method, and of the registry's.
    pub(super) fn name(self) -> &'static str {
        match self {
            OnElected => "on_elected",
            OnInit => "on_init",
            Reconcile => "reconcile",
            ReconcileAll => "reconcile_all",
            Finalize => "finalize",
            OnGone => "on_gone",
            WhileLeading => "while_leading",
            WhileRunning => "while_running",
        }
    }

    pub(super) fn options(self) -> Vec<Known> {
        match self {
            OnElected | OnInit | Finalize | OnGone => [TIMEOUT, BACKOFF].concat(),
            Reconcile => {
                [SCHEDULE, TIMEOUT, BACKOFF, SELECTION, &[("error_condition", Takes::Text)]].concat()
            }
            ReconcileAll => [GROUPING, SCHEDULE, TIMEOUT, BACKOFF, SELECTION].concat(),
            WhileLeading | WhileRunning => BACKOFF.to_vec(),
        }
    }

    pub(super) fn is_init(self) -> bool {
        matches!(self, OnElected | OnInit)
    }

    pub(super) fn may_take_state(self) -> bool {
        !self.is_init() && self != WhileRunning
    }

    /// The parameter after the context, as errors show it.
    pub(super) fn subject(self) -> Option<&'static str> {
        match self {
            Reconcile | Finalize => Some("object: &Kind"),
            ReconcileAll => Some("group: &Group<Kind, Key>"),
            OnGone => Some("gone: &Gone<Kind>"),
            OnElected | OnInit | WhileLeading | WhileRunning => None,
        }
    }

    pub(super) fn context(self) -> &'static str {
        if self == OnElected { "LiveCx" } else { "Cx" }
    }

    /// What the `Result` holds, as errors show it.
    pub(super) fn output(self) -> &'static str {
        match self {
            OnInit => "State",
            Finalize => "Cleanup",
            _ => "()",
        }
    }
}
