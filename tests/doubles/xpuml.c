// A double of Kunlunxin's management library. XPUML_DOUBLE has a digit for each index: the N of its /dev/xpuN.

#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, NO_PERMISSION = 4 };
static char *cards;

int xpumlInit(void) { return cards = getenv("XPUML_DOUBLE"), SUCCESS; }
int xpumlDeviceGetCount(unsigned *count) { return cards ? *count = strlen(cards), SUCCESS : UNINITIALIZED; }
int xpumlDeviceGetId(char *card, int *id) { return *id = *card - '0', SUCCESS; }

int xpumlDeviceGetHandleByIndex(unsigned index, char **card) {
    return cards[index] == '-' ? NO_PERMISSION : (*card = cards + index, SUCCESS);
}
