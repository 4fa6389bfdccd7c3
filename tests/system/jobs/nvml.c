// As much of libnvidia-ml.so.1 as tells of four GPUs. The second may not be opened, the third has no
// figure for its load, and the fourth is lost. On each, process PID has 200 bytes and process 1 has 100.
// With no PID, it hangs.

#include <stdint.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, NO_PERMISSION = 4, GPU_IS_LOST = 15 };

typedef struct {
    uint32_t pid;
    uint64_t memory;
} process;

int nvmlInit_v2(void) { return PID ? 0 : pause(); }
int nvmlDeviceGetCount_v2(uint32_t *count) { return *count = 4, 0; }
int nvmlDeviceGetMemoryInfo(uintptr_t device, uint64_t *bytes) { return bytes[0] = 1000, bytes[1] = 700, bytes[2] = 300, 0; }

int nvmlDeviceGetHandleByIndex_v2(uint32_t index, uintptr_t *device) {
    return *device = index, index == 1 ? NO_PERMISSION : index == 3 ? GPU_IS_LOST : 0;
}

int nvmlDeviceGetUtilizationRates(uintptr_t device, uint32_t *percent) {
    return percent[0] = 75, percent[1] = 20, device == 2 ? NOT_SUPPORTED : 0;
}

int nvmlDeviceGetComputeRunningProcesses(uintptr_t device, uint32_t *count, process *all) {
    all[0] = (process){1, 100}, all[1] = (process){PID, 200};
    return *count = 2, 0;
}
