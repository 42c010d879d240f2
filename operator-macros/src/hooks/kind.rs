//! The kinds of hook, with the name, options, parameters and return type of each.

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
    Validate,
    Mutate,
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
const ONLY_IF: &[Known] = &[("only_if", Takes::Function)];
const GROUPING: &[Known] =
    &[("group_by", Takes::Function), ("debounce", Takes::Delay), ("max_wait", Takes::Delay)];

const ADMISSION: &[Known] = &[
    ("operations", Takes::Operations),
    ("subresources", Takes::Names),
    ("fail_open", Takes::Nothing),
    ("fail_closed", Takes::Nothing),
    ("labels", Takes::Text),
    ("namespaces", Takes::Names),
    ("own_namespace", Takes::Nothing),
];

impl HookKind {
    /// The attribute may be written with a path, as in `#[operator_core::reconcile]`.
    pub(super) fn of(attribute: &Attribute) -> Option<Self> {
        let name = &attribute.path().segments.last()?.ident;
        [
            OnElected,
            OnInit,
            Reconcile,
            ReconcileAll,
            Finalize,
            OnGone,
            WhileLeading,
            WhileRunning,
            Validate,
            Mutate,
        ]
        .into_iter()
        .find(|kind| name == kind.name())
    }

    /// The hook's name, which is shared by the attribute, the trait's method and the `Registry` method.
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
            Validate => "validate",
            Mutate => "mutate",
        }
    }

    pub(super) fn options(self) -> Vec<Known> {
        match self {
            OnElected | OnInit | OnGone => [TIMEOUT, BACKOFF].concat(),
            Finalize => [TIMEOUT, BACKOFF, ONLY_IF].concat(),
            Reconcile => [
                SCHEDULE,
                TIMEOUT,
                BACKOFF,
                SELECTION,
                ONLY_IF,
                &[
                    ("error_condition", Takes::Text),
                    ("ready_condition", Takes::Text),
                    ("pausable", Takes::Nothing),
                    ("prune_deselected", Takes::Nothing),
                ],
            ]
            .concat(),
            ReconcileAll => [GROUPING, SCHEDULE, TIMEOUT, BACKOFF, SELECTION].concat(),
            WhileLeading | WhileRunning => BACKOFF.to_vec(),
            Validate | Mutate => [ADMISSION, TIMEOUT].concat(),
        }
    }

    pub(super) fn is_init(self) -> bool {
        matches!(self, OnElected | OnInit)
    }

    pub(super) fn is_webhook(self) -> bool {
        matches!(self, Validate | Mutate)
    }

    pub(super) fn may_take_state(self) -> bool {
        !self.is_init() && !self.is_webhook() && self != WhileRunning
    }

    /// The parameter that follows the context, as error messages spell it.
    pub(super) fn subject(self) -> Option<&'static str> {
        match self {
            Reconcile | Finalize | Validate => Some("object: &Kind"),
            Mutate => Some("object: &mut Kind"),
            ReconcileAll => Some("group: &Group<Kind, Key>"),
            OnGone => Some("gone: &Gone<Kind>"),
            OnElected | OnInit | WhileLeading | WhileRunning => None,
        }
    }

    pub(super) fn context(self) -> &'static str {
        match self {
            OnElected => "LiveCx",
            Validate | Mutate => "AdmissionCx",
            _ => "Cx",
        }
    }

    /// The type inside the hook's `Result`, as error messages spell it.
    pub(super) fn output(self) -> &'static str {
        match self {
            OnInit => "State",
            Finalize => "Cleanup",
            _ => "()",
        }
    }
}
