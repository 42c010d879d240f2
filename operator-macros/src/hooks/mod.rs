//! Expands `#[hooks]`: removes the hook attributes from the methods of an impl block, and implements a trait for each
//! hook.

mod emit;
mod hook;
pub(crate) mod kind;
mod signature;

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::{Error, ImplItem, ItemImpl, Path, parse_quote};

use self::{hook::Hook, kind::HookKind};

pub(crate) fn expand(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let Ok(mut block) = syn::parse2::<ItemImpl>(item.clone()) else {
        let is_impl = item.clone().into_iter().any(|token| token.to_string() == "impl");
        // If the item is an impl block that does not parse, add no error. The compiler's own syntax error is clearer.
        let message = "`#[hooks]` belongs on the controller's impl block. Move it there";
        let error = (!is_impl).then(|| emit::stand_in(Error::new(Span::call_site(), message)));
        return quote!(#item #error);
    };
    let Marks { hooks, paths, mut errors } = Marks::take_from(&mut block);
    if !arguments.is_empty() {
        errors.push(Error::new_spanned(arguments, "`#[hooks]` has no options. Put them on each hook"));
    }
    if let Some((path, _)) = &block.trait_ {
        errors.push(Error::new_spanned(path, "`#[hooks]` needs a plain impl block. Remove the trait"));
    }
    let traits = if errors.is_empty() { emit::traits(&block, &hooks) } else { emit::stub(&block) };
    let errors = errors.iter().map(Error::to_compile_error);
    // Import each hook attribute, so that an editor can show its docs and the user's import does not count as unused.
    quote! {
        #block
        #(#errors)*
        #traits
        #[allow(unused_imports)]
        const _: () = { #(use #paths as _;)* };
    }
}

/// Reports a hook attribute that is outside a `#[hooks]` block. Inside such a block the attribute is removed, and so is
/// never expanded.
pub(crate) fn expand_stray(kind: HookKind, item: TokenStream) -> TokenStream {
    let message = format!("`#[{}]` does nothing by itself. Put `#[hooks]` on its impl block", kind.name());
    let error = Error::new(Span::call_site(), message);
    match syn::parse2::<syn::ImplItemFn>(item.clone()) {
        Ok(mut method) => {
            let stand_in = emit::stand_in(error);
            method.block.stmts.insert(0, parse_quote!(#stand_in));
            quote!(#method)
        }
        Err(_) => [item, error.into_compile_error()].into_iter().collect(),
    }
}

#[derive(Default)]
struct Marks {
    hooks: Vec<Hook>,
    /// The paths of the hook attributes, as the user wrote them.
    paths: Vec<Path>,
    errors: Vec<Error>,
}

impl Marks {
    fn take_from(block: &mut ItemImpl) -> Self {
        let mut marks = Self::default();
        for item in &mut block.items {
            let ImplItem::Fn(method) = item else { continue };
            let attributes: Vec<_> =
                method.attrs.extract_if(.., |attribute| HookKind::of(attribute).is_some()).collect();
            for attribute in attributes {
                marks.paths.push(attribute.path().clone());
                let Some(kind) = HookKind::of(&attribute) else { continue };
                let hook = Hook::parse(kind, attribute, method).and_then(|hook| {
                    marks.hooks.iter().try_for_each(|earlier| hook.check_beside(earlier)).map(|()| hook)
                });
                match hook {
                    Ok(hook) => marks.hooks.push(hook),
                    Err(error) => marks.errors.push(error),
                }
            }
        }
        marks
    }
}
