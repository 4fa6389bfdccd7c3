//! Dividing one machine's GPUs, SMs and cores among the members that run on it.

use crate::programs::backend::{Backend, Device};

/// Where a member's programs run.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Share {
    /// `None` on the CPU.
    pub gpu: Option<u32>,
    /// A list for `--sms`.
    pub sms: String,
}

/// Processes on one GPU take turns, which makes a round last milliseconds. So members share one only
/// if `backend` insists on CUDA. Otherwise those beyond the GPUs divide the cores.
pub(super) fn divide(
    backend: Option<Backend>,
    gpus: &[(u32, Device)],
    cores: &[u32],
    members: usize,
) -> Vec<Share> {
    let share_of = |id: usize| {
        let (index, rank, sharers) = if members <= gpus.len() {
            // The first of the GPUs that its jobs get.
            (id * gpus.len() / members, 0, 1)
        } else if backend == Some(Backend::Cuda) {
            let index = id % gpus.len();
            (index, id / gpus.len(), (members - index).div_ceil(gpus.len()))
        } else if id < gpus.len() {
            (id, 0, 1)
        } else {
            return Share { gpu: None, sms: run_of(cores, id - gpus.len(), members - gpus.len()) };
        };
        let (ordinal, device) = &gpus[index];
        Share { gpu: Some(*ordinal), sms: run_of(&device.sms, rank, sharers) }
    };
    (0..members).map(share_of).collect()
}

/// An equal run of `all`. With too few to go round, members share.
pub(super) fn run(all: &[u32], id: usize, count: usize) -> &[u32] {
    let range = id * all.len() / count..(id + 1) * all.len() / count;
    if count <= all.len() { &all[range] } else { &all[id % all.len()..][..1] }
}

/// The same, as a list.
pub(super) fn run_of(all: &[u32], id: usize, count: usize) -> String {
    run(all, id, count).iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_get_cores_of_their_own_while_there_are_enough() {
        let shares = |count| (0..count).map(|id| run_of(&[0, 1, 4], id, count)).collect::<Vec<_>>();
        assert_eq!(shares(1), ["0,1,4"]);
        assert_eq!(shares(2), ["0", "1,4"]);
        assert_eq!(shares(4), ["0", "1", "4", "0"]);
    }

    #[test]
    fn members_share_a_gpu_only_if_they_must() {
        let device = Device { backend: Backend::Cuda, name: "".into(), cc: 90, sms: vec![0, 1] };
        let shares = |backend, ordinals: &[u32], members| {
            let gpus: Vec<_> = ordinals.iter().map(|&ordinal| (ordinal, device.clone())).collect();
            let name =
                |Share { gpu, sms }| gpu.map_or(format!("cpu:{sms}"), |gpu| format!("{gpu}:{sms}"));
            divide(backend, &gpus, &[4, 5], members).into_iter().map(name).collect::<Vec<_>>()
        };
        assert_eq!(shares(None, &[], 2), ["cpu:4", "cpu:5"]);
        assert_eq!(shares(None, &[1], 3), ["1:0,1", "cpu:4", "cpu:5"]);
        assert_eq!(shares(None, &[0, 1, 2, 3], 2), ["0:0,1", "2:0,1"]);
        assert_eq!(shares(Some(Backend::Cuda), &[0, 3], 3), ["0:0", "3:0,1", "0:1"]);
    }
}
