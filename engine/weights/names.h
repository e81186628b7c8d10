/* The prefixes that keep the tensors of a source's weight sets apart. */
#ifndef ENGINE_WEIGHTS_NAMES_H
#define ENGINE_WEIGHTS_NAMES_H

#include "engine/weights/scan.h"

/* Sorts the layout's sets, and sets their prefixes. */
int weights_names_assign(struct weights_scan *scan);

#endif
