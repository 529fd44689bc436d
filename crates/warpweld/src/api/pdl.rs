//! The switch for PDL that the builders of operations on one GPU share.

/// Defines the method that sets `self.args.dependent_launch`.
macro_rules! dependent_launch_method {
    () => {
        /// Says whether to use programmatic dependent launch (PDL), as in
        /// [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch).
        #[doc(alias = "pdl")]
        #[inline]
        pub fn dependent_launch(mut self, dependent: bool) -> Self {
            self.args.dependent_launch = dependent;
            self
        }
    };
}

pub(crate) use dependent_launch_method;
