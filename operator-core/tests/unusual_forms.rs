//! What users may write, though the examples do not.

use std::{marker::PhantomData, time::Duration};

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use operator_core::{Cache, Controller, Cx, Given, Group, Kind, Operator, hooks, on_init, reconcile};

const LONG: Duration = Duration::from_secs(90);

/// Not the framework's `Result`.
type Result<T> = std::io::Result<T>;

#[derive(Controller)]
#[controller(name = "generic")]
#[controller(every_replica)]
struct Generic<K: Kind> {
    objects: Cache<K>,
    _value: Given<PhantomData<K>>,
}

#[hooks]
impl<K: Kind> Generic<K> {
    const GREETING: &str = "hello";

    #[on_init(timeout = LONG,)]
    async fn on_init(&self, cx: &Cx) -> Result<[usize; 2]> {
        Ok([self.objects.list(cx).decoded().len(), Self::GREETING.len()])
    }

    #[reconcile(changes = spec, every = "1m30s")]
    pub(crate) async fn reconcile(&self, _: &'_ Cx, _: &K, _: &[usize; 2]) -> anyhow::Result<()> {
        Ok(())
    }

    #[cfg(any())]
    #[reconcile]
    async fn left_out(&self, _: &Cx, _: &Missing) -> Result<()> {
        Ok(())
    }
}

#[derive(Controller)]
struct HTTPRoutes;

macro_rules! count {
    ($($method:ident: $kind:ty, $debounce:expr;)*) => {
        #[operator_core::hooks]
        impl HTTPRoutes {$(
            #[operator_core::reconcile_all(debounce = $debounce)]
            async fn $method(&self, _: &operator_core::LiveCx, _: &Group<$kind>) -> Result<()> {
                Ok(())
            }
        )*}
    };
}

count! { pods: Pod, "0s"; again: Pod, LONG; secrets: Secret, "1s"; }

#[test]
fn the_macros_take_generics_paths_constants_and_the_output_of_other_macros() {
    assert_eq!([HTTPRoutes::NAME, Generic::<Pod>::NAME], ["http-routes", "generic"]);
    assert_eq!([Generic::<Pod>::EVERY_REPLICA, HTTPRoutes::EVERY_REPLICA], [true, false]);
    let _ = Operator::new("demo").controller::<Generic<ConfigMap>>().controller::<HTTPRoutes>();
}
