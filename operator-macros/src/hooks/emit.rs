//! Generates the trait impls for hooks that have passed the checks. Each type keeps its span from the user's code, so
//! that a compile error points there.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::{Error, ItemImpl, ext::IdentExt, spanned::Spanned};

use super::{hook::Hook, kind::HookKind};

pub(super) fn traits(block: &ItemImpl, hooks: &[Hook]) -> TokenStream {
    let init: Vec<_> = hooks.iter().filter(|hook| hook.kind.is_init()).collect();
    let init_methods = init.iter().map(|hook| {
        let (conditions, method) = (&hook.conditions, method(hook));
        quote!(#(#conditions)* #method)
    });
    let state = match init.iter().find_map(|hook| hook.signature.new_state.as_ref()) {
        Some(state) => quote!(type State = #state;),
        None => no_state(),
    };
    let registrations = hooks.iter().enumerate().map(|(id, hook)| registration(hook, id));
    let items = quote! {
        #state
        #(#init_methods)*
        fn register(_hooks: &mut ::operator_core::Registry<'_, Self>) { #(#registrations)* }
    };
    let mut tokens = implement(block, quote!(::operator_core::Hooks), items);
    for (id, hook) in hooks.iter().enumerate().filter(|(_, hook)| !hook.kind.is_init()) {
        let (conditions, access, method) = (&hook.conditions, access(hook), method(hook));
        let implementation = implement(block, trait_of(hook, id), quote!(#access #method));
        tokens.extend(quote!(#(#conditions)* #implementation));
    }
    tokens
}

/// Generates an empty `Hooks` impl after a mistake, so that `Operator::controller` does not cause a second error.
pub(super) fn stub(block: &ItemImpl) -> TokenStream {
    implement(block, quote!(::operator_core::Hooks), no_hooks())
}

/// Like [`stub`], for when the macro cannot see the controller's type. The compile error is placed inside the impl's
/// self type. The compiler treats an impl for an erroneous type as matching any type, and so reports no missing impl.
pub(super) fn stand_in(error: Error) -> TokenStream {
    let (error, items) = (error.into_compile_error(), no_hooks());
    quote!(impl ::operator_core::Hooks for <[(); #error] as ::core::iter::IntoIterator>::Item { #items })
}

fn implement(block: &ItemImpl, name: TokenStream, items: TokenStream) -> TokenStream {
    let (controller, (generics, _, bounds)) = (&block.self_ty, block.generics.split_for_impl());
    quote!(#[automatically_derived] impl #generics #name for #controller #bounds { #items })
}

fn no_hooks() -> TokenStream {
    let state = no_state();
    quote!(#state fn register(_: &mut ::operator_core::Registry<'_, Self>) {})
}

fn no_state() -> TokenStream {
    quote! {
        type State = ();
        async fn on_init(&self, _: &::operator_core::Cx) -> ::operator_core::Result<()> {
            ::core::result::Result::Ok(())
        }
    }
}

/// The generic arguments that a hook's trait and its options type share. `id` distinguishes hooks whose arguments could
/// otherwise be equal.
fn arguments(hook: &Hook, id: usize) -> TokenStream {
    let subject = hook.signature.subject.as_ref();
    let (kind, key) =
        (subject.map(|subject| &subject.kind), subject.map(|subject| subject.group_key_or_unit()));
    match hook.kind {
        HookKind::OnElected | HookKind::OnInit => quote!(),
        HookKind::Reconcile | HookKind::OnGone => quote!(#kind),
        HookKind::ReconcileAll => quote!(#kind, #key, #id),
        HookKind::Finalize | HookKind::Validate | HookKind::Mutate => quote!(#kind, #id),
        HookKind::WhileLeading | HookKind::WhileRunning => quote!(#id),
    }
}

fn trait_of(hook: &Hook, id: usize) -> TokenStream {
    let name = Ident::new(&heck::AsUpperCamelCase(hook.kind.name()).to_string(), Span::call_site());
    let arguments = arguments(hook, id);
    quote!(::operator_core::#name<#arguments>)
}

fn registration(hook: &Hook, id: usize) -> TokenStream {
    let Hook { kind, method, options, seed, conditions, .. } = hook;
    let (arguments, task) = (arguments(hook, id), method.unraw().to_string());
    let span = hook.signature.subject.as_ref().map_or(method.span(), |subject| subject.kind.span());
    let start = |span: Span, hook: &str, constructor: &str| {
        let [hook, constructor] = [hook, constructor].map(|name| Ident::new(name, span));
        quote_spanned!(span=> ::operator_core::#hook::<#arguments>::#constructor(#seed))
    };
    let start = match (kind, seed) {
        (HookKind::OnElected | HookKind::OnInit, _) => start(span, "InitHook", "default"),
        (HookKind::Reconcile, _) => start(span, "ReconcileHook", "default"),
        (HookKind::ReconcileAll, None) => start(span, "GroupHook", "default"),
        (HookKind::ReconcileAll, Some(group_by)) => start(group_by.span(), "GroupHook", "by"),
        (HookKind::Finalize, _) => start(span, "FinalizeHook", "new"),
        (HookKind::OnGone, _) => start(span, "GoneHook", "default"),
        (HookKind::Validate | HookKind::Mutate, _) => {
            quote_spanned!(span=> ::operator_core::AdmissionHook::<#arguments>::new(#task))
        }
        (HookKind::WhileLeading | HookKind::WhileRunning, _) => {
            quote!(::operator_core::TaskHook::<#arguments>::new(#task))
        }
    };
    let register = Ident::new(kind.name(), span);
    quote!(#(#conditions)* _hooks.#register::<#arguments>(#start #options);)
}

fn access(hook: &Hook) -> TokenStream {
    match &hook.signature.state {
        _ if !hook.kind.may_take_state() => quote!(),
        None => quote!(
            type Access = ();
        ),
        Some(reference) => {
            let (state, span) = (&reference.elem, reference.elem.span());
            let holder = Ident::new(if hook.signature.is_exclusive() { "Exclusive" } else { "Shared" }, span);
            let access = quote_spanned!(span=> ::operator_core::#holder<#state>);
            quote!(type Access = #access;)
        }
    }
}

/// Generates the trait's method, which calls the user's method.
fn method(hook: &Hook) -> TokenStream {
    let Hook { kind, method, signature, .. } = hook;
    let [name, context] = [kind.name(), kind.context()].map(|name| Ident::new(name, Span::call_site()));
    let (mut parameters, mut passed) = (vec![quote!(cx: &::operator_core::#context)], vec![quote!(cx)]);
    if let Some(subject) = &signature.subject {
        let (object, key) = (&subject.kind, subject.group_key_or_unit());
        let written = match kind {
            HookKind::ReconcileAll => quote_spanned!(subject.span=> ::operator_core::Group<#object, #key>),
            HookKind::OnGone => quote_spanned!(subject.span=> ::operator_core::Gone<#object>),
            _ => quote!(#object),
        };
        let mutability = (*kind == HookKind::Mutate).then(|| quote!(mut));
        parameters.push(quote!(subject: &#mutability #written));
        passed.push(quote!(subject));
        let old = Ident::new("_old", signature.old.unwrap_or_else(Span::call_site));
        parameters.extend(kind.is_webhook().then(|| quote!(#old: ::core::option::Option<&#written>)));
        passed.extend(signature.old.map(|_| quote!(#old)));
    }
    parameters.extend(kind.may_take_state().then(|| quote!(_state: &mut Self::Access)));
    passed.extend(signature.state.as_ref().map(|_| quote!(_state)));
    let output = match (&signature.new_state, kind) {
        (Some(_), _) => quote!(Self::State),
        (None, HookKind::Finalize) => quote!(::operator_core::Cleanup),
        (None, _) => quote!(()),
    };
    let result = Ident::new("result", signature.output);
    quote! {
        async fn #name(&self, #(#parameters),*) -> ::operator_core::Result<#output> {
            let #result = Self::#method(self, #(#passed),*).await;
            ::operator_core::HookResult::<#output>::into_hook_result(#result)
        }
    }
}
