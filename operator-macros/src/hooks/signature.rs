//! Parses a hook's signature. This module checks the number and form of the parameters, and the generated trait impls
//! make the compiler check their types.

use proc_macro2::Span;
use quote::ToTokens;
use syn::{
    Error, FnArg, GenericArgument, PathArguments, ReceiverKind, Result, ReturnType, Type, TypeReference,
    parse_quote, spanned::Spanned,
};

use super::kind::HookKind;

pub(super) struct Signature {
    /// The type of the object or group that the hook runs for, without its `&`.
    pub(super) subject: Option<Subject>,
    pub(super) state: Option<TypeReference>,
    /// The span of a webhook's `old` parameter, if it has that parameter.
    pub(super) old: Option<Span>,
    /// The state type, which is the type inside the `Result` of an `#[on_init]` hook.
    pub(super) new_state: Option<Type>,
    pub(super) output: Span,
}

pub(super) struct Subject {
    pub(super) kind: Type,
    /// The `G` of a `Group<K, G>`.
    pub(super) group_key: Option<Type>,
    pub(super) span: Span,
}

impl Signature {
    pub(super) fn parse(kind: HookKind, signature: &syn::Signature) -> Result<Self> {
        let wrong = |at: &dyn ToTokens, problem: &str| {
            Error::new_spanned(at, format!("{problem}. {}", expected_form(kind, signature)))
        };
        if signature.asyncness.is_none() {
            return Err(Error::new(signature.fn_token.span, "a hook must be async. Write `async fn`"));
        }
        if let Some(parameter) = signature.generics.params.first() {
            return Err(wrong(parameter, "a hook cannot be generic"));
        }
        let mut inputs = signature.inputs.iter();
        match inputs.next() {
            Some(FnArg::Receiver(receiver))
                if matches!(receiver.kind, ReceiverKind::Reference(_, _, None)) => {}
            Some(FnArg::Receiver(receiver)) => {
                let message = "a hook takes `&self`. Return what changes from `#[on_init]`, and take that as `&mut State`";
                return Err(Error::new_spanned(receiver, message));
            }
            _ => return Err(wrong(&signature.ident, "this hook lacks `&self`")),
        }
        let mut types = inputs.filter_map(|input| match input {
            FnArg::Typed(input) => Some(ungrouped(&input.ty)),
            FnArg::Receiver(_) => None,
        });
        let mut next_reference = |what: &str, is_mutable: bool| match types.next() {
            Some(Type::Reference(reference)) if reference.mutability.is_some() == is_mutable => {
                Ok(ungrouped(&reference.elem))
            }
            Some(other) => Err(wrong(
                other,
                &format!("{what} must be taken with `{}`", if is_mutable { "&mut" } else { "&" }),
            )),
            None => Err(wrong(&signature.ident, &format!("this hook lacks {what}"))),
        };

        let context = next_reference("the context", false)?;
        if let Some(problem) = problem_with(context, kind) {
            return Err(Error::new_spanned(context, problem));
        } else if !["Cx", "LiveCx", "AdmissionCx"].iter().any(|name| is_called(context, name)) {
            return Err(wrong(context, "the context comes first"));
        }
        let subject = kind
            .subject()
            .map(|_| Subject::parse(kind, next_reference("the object", kind == HookKind::Mutate)?))
            .transpose()?;

        let mut types = types.peekable();
        let old = types.next_if(|next| kind.is_webhook() && is_called(next, "Option")).map(Spanned::span);
        let state = match types.next() {
            None => None,
            Some(extra) if kind.is_webhook() => {
                let message = "all that can follow the object is `old: Option<&Kind>`. A webhook runs on every replica, and so has no state";
                return Err(Error::new_spanned(extra, message));
            }
            Some(extra) if !kind.may_take_state() => return Err(wrong(extra, "this hook cannot take state")),
            Some(Type::Reference(state)) if state.mutability.is_some() && kind == HookKind::WhileLeading => {
                let message = "a task with `&mut State` would keep every other hook waiting. Take `&State`";
                return Err(Error::new_spanned(state, message));
            }
            Some(Type::Reference(state)) => Some(state.clone()),
            Some(owned) => {
                return Err(Error::new_spanned(owned, "take the state as `&State` or `&mut State`"));
            }
        };
        if let Some(extra) = types.next() {
            let message = "a hook takes one state. Put all of it in the struct that `#[on_init]` returns";
            return Err(Error::new_spanned(extra, message));
        }

        let must_return = format!("this hook must return `Result<{}>`", kind.output());
        let ReturnType::Type(_, output) = &signature.output else {
            return Err(Error::new(signature.ident.span(), must_return));
        };
        let held = || match arguments(output).first() {
            Some(state) if last_name(output).is_some_and(|name| name.ends_with("Result")) => {
                Ok((*state).clone())
            }
            _ => Err(Error::new_spanned(output, must_return)),
        };
        let new_state = (kind == HookKind::OnInit).then(held).transpose()?;
        Ok(Self { subject, state, old, new_state, output: output.span() })
    }

    pub(super) fn is_exclusive(&self) -> bool {
        self.state.as_ref().is_some_and(|state| state.mutability.is_some())
    }
}

impl Subject {
    fn parse(hook: HookKind, written: &Type) -> Result<Self> {
        let subject = |kind: &Type, group_key: Option<&Type>| {
            Ok(Self { kind: kind.clone(), group_key: group_key.cloned(), span: written.span() })
        };
        let shown =
            last_name(written).filter(|_| arguments(written).is_empty()).unwrap_or_else(|| "Kind".into());
        let message = match (hook, arguments(written).as_slice()) {
            (HookKind::ReconcileAll, [kind]) if is_called(written, "Group") => return subject(kind, None),
            (HookKind::ReconcileAll, [kind, key]) if is_called(written, "Group") => {
                return subject(kind, Some(key));
            }
            (HookKind::ReconcileAll, _) => {
                format!(
                    "`#[reconcile_all]` gets a whole group. Take `&Group<{shown}>`, or use `#[reconcile]`"
                )
            }
            (HookKind::OnGone, [kind]) if is_called(written, "Gone") => return subject(kind, None),
            (HookKind::OnGone, _) => {
                format!("an object that is gone may never have decoded. Take `&Gone<{shown}>`")
            }
            (_, [_, ..]) if is_called(written, "Group") => {
                "a group needs `#[reconcile_all]`. Use that".into()
            }
            _ => return subject(written, None),
        };
        Err(Error::new_spanned(written, message))
    }

    pub(super) fn group_key_or_unit(&self) -> Type {
        self.group_key.clone().unwrap_or_else(|| parse_quote!(()))
    }
}

/// If `context` is the context type of a different kind of hook, returns a message that explains why it cannot be used
/// here.
fn problem_with(context: &Type, kind: HookKind) -> Option<String> {
    Some(match last_name(context)?.as_str() {
"Cx" if kind == HookKind::OnElected => "the caches are not current yet in `#[on_elected]`. Take `&LiveCx`, or move cached reads to `#[on_init]`".into(),
"Cx" | "LiveCx" if kind.is_webhook() => "a webhook has no term, and cannot write. Take `&AdmissionCx`".into(),
"AdmissionCx" if !kind.is_webhook() => format!("only a webhook has this context. Take `&{}`", kind.context()),
_ => return None,
})
}

fn expected_form(kind: HookKind, signature: &syn::Signature) -> String {
    let subject = kind.subject().map(|subject| format!(", {subject}")).unwrap_or_default();
    let (name, context, output) = (&signature.ident, kind.context(), kind.output());
    format!("Write `async fn {name}(&self, cx: &{context}{subject}) -> Result<{output}>`")
}

/// Removes the invisible delimiters that wrap a type which was passed through a `macro_rules!`.
fn ungrouped(written: &Type) -> &Type {
    match written {
        Type::Group(group) => ungrouped(&group.elem),
        plain => plain,
    }
}

fn last_segment(written: &Type) -> Option<&syn::PathSegment> {
    match ungrouped(written) {
        Type::Path(path) => path.path.segments.last(),
        _ => None,
    }
}

fn last_name(written: &Type) -> Option<String> {
    last_segment(written).map(|segment| segment.ident.to_string())
}

fn is_called(written: &Type, name: &str) -> bool {
    last_segment(written).is_some_and(|segment| segment.ident == name)
}

fn arguments(written: &Type) -> Vec<&Type> {
    let Some(PathArguments::AngleBracketed(brackets)) =
        last_segment(written).map(|segment| &segment.arguments)
    else {
        return Vec::new();
    };
    let types = brackets.args.iter().filter_map(|argument| match argument {
        GenericArgument::Type(argument) => Some(argument),
        _ => None,
    });
    types.collect()
}
