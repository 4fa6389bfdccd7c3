//! What `kmeans` must make of the whole numbers from 1, computed here without it.

/// The centroids after so many steps. Sums of whole numbers are exact, so each mean is rounded once,
/// as the program's is.
pub(super) fn centroids(rows: u32, k: u32, steps: u32) -> Vec<f64> {
    let mut centroids: Vec<_> = (1..=k).map(f64::from).collect();
    for _ in 0..steps {
        let mut clusters = vec![(0.0, 0.0); centroids.len()];
        // The centroids stay in order, so the nearest never moves back from one row to the next.
        let mut nearest = 0;
        for row in (1..=rows).map(f64::from) {
            let distance = |centroid: f64| (row - centroid) * (row - centroid);
            while centroids
                .get(nearest + 1)
                .is_some_and(|&it| distance(it) < distance(centroids[nearest]))
            {
                nearest += 1;
            }
            let (sum, count) = &mut clusters[nearest];
            (*sum, *count) = (*sum + row, *count + 1.0);
        }
        for (centroid, (sum, count)) in centroids.iter_mut().zip(clusters) {
            if count > 0.0 {
                *centroid = sum / count;
            }
        }
    }
    centroids
}
