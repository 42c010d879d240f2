//! One method that has a hook attribute, parsed and checked.

use proc_macro2::Ident;
use quote::ToTokens;
use syn::{Attribute, Error, Expr, ImplItemFn, Lit, Result};

use super::{kind::HookKind, signature::Signature};
use crate::options::{Given, Literal, Options, arguments_of};

pub(super) struct Hook {
    pub(super) kind: HookKind,
    pub(super) attribute: Attribute,
    pub(super) method: Ident,
    pub(super) signature: Signature,
    pub(super) options: Options,
    /// The argument for the constructor of the hook's options: the finalizer's name, or the `group_by` function.
    pub(super) seed: Option<proc_macro2::TokenStream>,
    /// The method's `#[cfg]` attributes, which are copied onto everything that is generated from the method.
    pub(super) conditions: Vec<Attribute>,
}

impl Hook {
    pub(super) fn parse(kind: HookKind, attribute: Attribute, method: &ImplItemFn) -> Result<Self> {
        if kind.is_webhook() && !cfg!(feature = "webhooks") {
            let message = "webhooks are behind a feature. Run `cargo add operator-core --features webhooks`";
            return Err(Error::new_spanned(attribute, message));
        }
        let mut arguments = arguments_of(&attribute)?;
        let finalizer =
            (kind == HookKind::Finalize).then(|| finalizer(&attribute, &mut arguments)).transpose()?;
        let mut options = Options::parse(arguments, &kind.options(), kind.name())?;
        options.check_order("debounce", "max_wait")?;
        options.check_order("backoff", "max_backoff")?;
        let signature = Signature::parse(kind, &method.sig)?;

        if let Some(Given { literal: Some(Literal::Count(2..)), argument, .. }) = options.get("concurrency")
            && signature.is_exclusive()
        {
            let message = "a hook with `&mut State` runs alone. Remove `concurrency`, or take `&State`";
            return Err(Error::new_spanned(argument, message));
        }
        let group_by = options.take("group_by").map(|given| given.argument);
        if let Some(key) = signature.subject.as_ref().and_then(|subject| subject.group_key.as_ref())
            && group_by.is_none()
            && key.to_token_stream().to_string() != "()"
        {
            return Err(Error::new_spanned(
                key,
                "nothing gives this key. Add `group_by = ...`, or remove the key",
            ));
        }
        let conditions: Vec<_> =
            method.attrs.iter().filter(|other| other.path().is_ident("cfg")).cloned().collect();
        if let Some(condition) = conditions.first().filter(|_| kind == HookKind::OnInit) {
            let message = "`#[on_init]` decides the type of the state, so it cannot be left out. Move the `cfg` inside it";
            return Err(Error::new_spanned(condition, message));
        }
        let (method, seed) = (method.sig.ident.clone(), finalizer.or(group_by));
        Ok(Self { kind, attribute, method, signature, options, seed, conditions })
    }

    /// Fails if this hook conflicts with an `earlier` hook of the same impl block.
    pub(super) fn check_beside(&self, earlier: &Self) -> Result<()> {
        if !self.conditions.is_empty() || !earlier.conditions.is_empty() {
            return Ok(());
        }
        let (name, other) = (self.kind.name(), &earlier.method);
        let kind_of = |hook: &Self| Some(hook.signature.subject.as_ref()?.kind.to_token_stream().to_string());
        let starves = |task: &Self, hook: &Self| {
            task.kind == HookKind::WhileLeading
                && task.signature.state.is_some()
                && hook.signature.is_exclusive()
        };
        let message = match self.kind {
            _ if starves(self, earlier) || starves(earlier, self) => {
                let (task, hook) = if starves(self, earlier) { (self, earlier) } else { (earlier, self) };
                let message = format!(
                    "this task would hold the state for the whole term, so `{}` could never have it as `&mut`. Remove this parameter",
                    hook.method
                );
                return Err(Error::new_spanned(&task.signature.state, message));
            }
            kind if kind != earlier.kind => return Ok(()),
            kind if kind.is_init() => {
                format!("a controller has one `#[{name}]`, and `{other}` is that already. Merge the two")
            }
            HookKind::Reconcile | HookKind::OnGone if kind_of(self) == kind_of(earlier) => format!(
                "`{other}` is the `#[{name}]` of this kind already. Merge the two, or move one to another controller"
            ),
            _ => return Ok(()),
        };
        Err(Error::new_spanned(&self.attribute, message))
    }
}

/// Removes and returns the finalizer's name, which is the first argument and can be a string or a constant. The full
/// validation of the name happens at run time.
fn finalizer(attribute: &Attribute, arguments: &mut Vec<Expr>) -> Result<proc_macro2::TokenStream> {
    const FORM: &str = r#"`#[finalize("example.com/cleanup")]`"#;
    match arguments.first() {
        None | Some(Expr::Assign(_)) => {
            Err(Error::new_spanned(attribute, format!("the finalizer needs a name. Write {FORM}")))
        }
        Some(Expr::Lit(name)) if !matches!(&name.lit, Lit::Str(name) if name.value().contains('/')) => {
            Err(Error::new_spanned(name, format!("a finalizer's name starts with a domain. Write {FORM}")))
        }
        Some(_) => Ok(arguments.remove(0).into_token_stream()),
    }
}
