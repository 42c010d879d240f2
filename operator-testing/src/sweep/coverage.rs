//! The result of a sweep or a simulation that has passed.

/// What a [`Sweep`](crate::Sweep) or a [`Simulation`](crate::Simulation) that passed has covered.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    pub(crate) cases: Vec<String>,
    pub(crate) missed: Vec<String>,
    pub(crate) states: usize,
    pub(crate) faults: usize,
    pub(crate) trace: u64,
}

impl Coverage {
    /// The names of the cases whose faults were injected.
    ///
    /// A sweep's case has a name such as `crash-after patch claims/status a 1`. That is the fault, the verb, the
    /// resource, the object, and a number that says which of the matching writes got the fault. A simulation's case has
    /// a name such as `17 crash@w2 lag@s1`, which is its seed and its faults.
    pub fn cases(&self) -> &[String] {
        &self.cases
    }

    /// The cases of a sweep whose fault could not be injected, because the operator did not make the write again. That
    /// happens, for example, when two runs of the scenario batch their changes differently. A simulation misses none.
    pub fn missed(&self) -> &[String] {
        &self.missed
    }

    /// How many states the invariant was checked on.
    pub fn states(&self) -> usize {
        self.states
    }

    /// How many faults were injected in all.
    pub fn faults(&self) -> usize {
        self.faults
    }

    /// For the framework's own tests: a hash of every request in a simulation, with its time, sender and body.
    #[doc(hidden)]
    pub fn trace(&self) -> u64 {
        self.trace
    }
}
