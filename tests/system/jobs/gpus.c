// As much of libcuda.so.1 as lists GPUs: one for each entry of CUDA_VISIBLE_DEVICES, the first of
// 10 GiB, the second of 20, and so on. They are too old for resident programs.

#include <stddef.h>
#include <stdlib.h>

int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int len, int device) { return *name = 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 6, 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = (device + 1) * (10ul << 30), 0; }

int cuDeviceGetCount(int *count) {
    *count = 1;
    for (const char *at = getenv("CUDA_VISIBLE_DEVICES"); *at; at++) *count += *at == ',';
    return 0;
}
