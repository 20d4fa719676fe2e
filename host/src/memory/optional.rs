//! The methods that add an optional tensor to an operation's struct of tensors.

/// For each field, which is an `Option`, a method of its name that takes a tensor or an `Option` of one.
macro_rules! optional_tensors {
    ($($(#[$doc:meta])* $field:ident: $maybe:ty,)+) => {
        $(
            $(#[$doc])*
            #[must_use]
            pub fn $field(self, $field: impl Into<$maybe>) -> Self {
                Self { $field: $field.into().0, ..self }
            }
        )+
    };
}
pub(crate) use optional_tensors;
