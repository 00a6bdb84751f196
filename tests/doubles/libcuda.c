// A double of the driver's library, for the real cuda-bindings to call. It prints what launches, copies and events get.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_FOUND = 500, CAPABILITY_MAJOR = 75 };
static void *current;

static int cuInit(unsigned flags) { return SUCCESS; }
static int cuDriverGetVersion(int *version) { return *version = atoi(getenv("CUDA_DOUBLE_VERSION")), SUCCESS; }
static int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, SUCCESS; }
static int cuDeviceGetAttribute(int *value, int which, int card) { return *value = 9 * (which == CAPABILITY_MAJOR), 0; }
static int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = device + 1, SUCCESS; }
static int cuCtxSetCurrent(void *context) { return current = context, SUCCESS; }
static int cuModuleGetFunction(char **function, void *module, char *name) { return *function = strdup(name), SUCCESS; }

static int cuModuleLoadData(long *module, const char *image) {
    *module = 1;
    return !current ? INVALID_CONTEXT : memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : SUCCESS;
}

static int cuLaunchKernel(char *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                          unsigned threads_z, unsigned shared_bytes, long stream, long **arguments, void **extra) {
    printf("%s on card %ld, stream %lx: %ux%ux%u of %ux%ux%u;", function, (long)current - 1, stream, x, y, z, threads,
           threads_y, threads_z);
    for (int i = 0; i < 4 && !extra; i++) printf(" %lx", *arguments[i]);
    printf("\n");
    return SUCCESS;
}

static int cuMemAllocHost(void **memory, size_t size) { return *memory = malloc(size), SUCCESS; }
static int cuEventCreate(long *event, unsigned flags) { static long count; return *event = ++count, SUCCESS; }
static int cuEventRecord(long event, long stream) { return printf("event %ld on %lx\n", event, stream), SUCCESS; }
static int cuEventSynchronize(long event) { return printf("wait for %ld\n", event), SUCCESS; }

static int cuMemcpyHtoDAsync(long target, const char *source, size_t size, long stream) {
    return printf("%.*s to %lx on %lx\n", (int)size, source, target, stream), SUCCESS;
}

static int cuMemcpyDtoHAsync(char *target, long source, size_t size, long stream) {
    return memset(target, 'x', size), printf("%zu from %lx on %lx\n", size, source, stream), SUCCESS;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
#define OFFER(each) if (!strcmp(name, #each)) return *function = each, SUCCESS;
    OFFER(cuInit) OFFER(cuDriverGetVersion) OFFER(cuDeviceGet) OFFER(cuDeviceGetAttribute)
    OFFER(cuDevicePrimaryCtxRetain) OFFER(cuCtxSetCurrent) OFFER(cuModuleLoadData) OFFER(cuModuleGetFunction)
    OFFER(cuLaunchKernel) OFFER(cuMemAllocHost) OFFER(cuMemcpyHtoDAsync) OFFER(cuMemcpyDtoHAsync)
    OFFER(cuEventCreate) OFFER(cuEventRecord) OFFER(cuEventSynchronize)
    if (!strcmp(name, "cuGetProcAddress")) return *function = cuGetProcAddress_v2, SUCCESS;  // for older bindings
    return *function = NULL, NOT_FOUND;
}
