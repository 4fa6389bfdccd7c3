//! Lists whose entries keep their index.

/// Puts `value` in the first free place, and returns its index.
pub fn insert<T>(slab: &mut Vec<Option<T>>, value: T) -> usize {
    let index = vacancy(slab);
    slab[index] = Some(value);
    index
}

/// The index of the first free place, which is made if there is none.
pub fn vacancy<T>(slab: &mut Vec<Option<T>>) -> usize {
    slab.iter().position(Option::is_none).unwrap_or_else(|| {
        slab.push(None);
        slab.len() - 1
    })
}
