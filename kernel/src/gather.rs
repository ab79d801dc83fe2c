//! Builds sets and maps in less code than `collect` does.

/// Inserts the `items` one by one. `collect` sorts them first, and so compiles a sort for each call.
pub(crate) fn gather<T, C: Default + Extend<T>>(items: impl IntoIterator<Item = T>) -> C {
    let mut all = C::default();
    all.extend(items);
    all
}
