#include "tests/simulation/tally.h"

#include "base/memory.h"

#include <stdio.h>

static struct {
    const char *text;
    unsigned long count;
} events[] = {
#define X(name, text) {text, 0},
    EVENTS(X)
#undef X
};

void tally(enum event event, bool happens)
{
    events[event].count += happens;
}

bool tally_report(void)
{
    bool all = true;
    for (size_t i = 0; i < COUNT_OF(events); i++) {
        fprintf(stderr, "%9lu  %s\n", events[i].count, events[i].text);
        all &= events[i].count > 0;
    }
    return all;
}
