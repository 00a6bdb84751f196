// A double of libnvidia-ml.so.1, with the signatures and error codes of NVML's reference. The real pynvml loads it.
// NVML_DOUBLE has one line for each card, and after a card one for each of its MIG devices: see nvml.py.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, INSUFFICIENT_SIZE,
       DRIVER_NOT_LOADED = 9 };
enum { MIG_SLOTS = 7 };

typedef struct {
    char uuid[96];
    int slot, gpu_instance, compute_instance;  // -1 for a card
    int major, compute_mode, allowed;
    unsigned long near[2];
} Unit;

static Unit units[64];
static int count = -1;

#define STARTED if (count < 0) return UNINITIALIZED
#define ANY(unit) STARTED; if (unit < units || unit >= units + count) return INVALID_ARGUMENT
#define CARD(unit) ANY(unit); if (unit->slot >= 0) return INVALID_ARGUMENT
#define PART(unit) ANY(unit); if (unit->slot < 0) return NOT_SUPPORTED

static int is_split(Unit *card) { return card + 1 < units + count && card[1].slot >= 0; }

static int give(const char *text, char *out, unsigned size) {
    if (strlen(text) >= size) return INSUFFICIENT_SIZE;
    strcpy(out, text);
    return SUCCESS;
}

const char *nvmlErrorString(int code) { return "an error of the double"; }

int nvmlInitWithFlags(unsigned flags) {
    const char *text = getenv("NVML_DOUBLE");
    if (!getenv("NVML_DOUBLE_DRIVER")[0]) return DRIVER_NOT_LOADED;
    int length;
    for (count = 0;; count++, text += length) {
        Unit *u = units + count;
        if (sscanf(text, "%95s %d %d %d %d %d %d %lu %lu%n", u->uuid, &u->slot, &u->gpu_instance, &u->compute_instance,
                   &u->major, &u->compute_mode, &u->allowed, u->near, u->near + 1, &length) < 9)
            return SUCCESS;
    }
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) { STARTED; return give(getenv("NVML_DOUBLE_DRIVER"), out, size); }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = 12080; return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *out) {
    STARTED;
    *out = 0;
    for (int i = 0; i < count; i++) *out += units[i].slot < 0;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Unit **out) {
    STARTED;
    for (*out = units; *out < units + count; ++*out)
        if ((*out)->slot < 0 && !index--) return (*out)->allowed ? SUCCESS : NO_PERMISSION;
    return INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Unit **out) {
    STARTED;
    for (*out = units; *out < units + count; ++*out)
        if (!strcmp((*out)->uuid, uuid)) return SUCCESS;
    return NOT_FOUND;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Unit *card, unsigned slot, Unit **out) {
    CARD(card);
    if (slot >= MIG_SLOTS) return INVALID_ARGUMENT;
    for (*out = card + 1; *out < units + count && (*out)->slot >= 0; ++*out)
        if ((*out)->slot == slot) return SUCCESS;
    return NOT_FOUND;
}

int nvmlDeviceGetMigMode(Unit *card, unsigned *current, unsigned *pending) {
    CARD(card);
    *current = is_split(card), *pending = !*current;
    return card->major < 8 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetCpuAffinity(Unit *card, unsigned words, unsigned long *out) {
    CARD(card);
    for (unsigned i = 0; i < words; i++) out[i] = i < 2 ? card->near[i] : 0;
    return card->near[0] || card->near[1] ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo(Unit *unit, unsigned long long *total_free_used) {
    ANY(unit);
    if (unit->slot < 0 && is_split(unit)) return NO_PERMISSION;
    total_free_used[0] = 80ull << 30, total_free_used[2] = (unit - units + 1ull) << 30;
    total_free_used[1] = total_free_used[0] - total_free_used[2];
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(Unit *card, unsigned *gpu_memory) {
    CARD(card);
    gpu_memory[0] = 10 * (card - units), gpu_memory[1] = 99;
    return is_split(card) ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetUUID(Unit *unit, char *out, unsigned size) { ANY(unit); return give(unit->uuid, out, size); }
int nvmlDeviceGetName(Unit *unit, char *out, unsigned size) { ANY(unit); return give("NVIDIA Double", out, size); }
int nvmlDeviceGetComputeMode(Unit *card, int *out) { CARD(card); *out = card->compute_mode; return SUCCESS; }
int nvmlDeviceGetMaxMigDeviceCount(Unit *card, unsigned *out) { CARD(card); *out = MIG_SLOTS; return SUCCESS; }
int nvmlDeviceGetGpuInstanceId(Unit *part, unsigned *out) { PART(part); *out = part->gpu_instance; return SUCCESS; }
int nvmlDeviceGetComputeInstanceId(Unit *part, unsigned *out) { PART(part); *out = part->compute_instance; return SUCCESS; }

int nvmlDeviceGetCudaComputeCapability(Unit *card, int *major, int *minor) {
    CARD(card);
    *major = card->major, *minor = 0;
    return SUCCESS;
}
