/* The prefixes that keep the tensors of a source's weight sets apart. */
#ifndef ENGINE_EXCHANGE_IMPORT_NAMES_H
#define ENGINE_EXCHANGE_IMPORT_NAMES_H

#include "engine/exchange/import_scan.h"

/* A file's place in the order in which from_pretrained looks, or SIZE_MAX. */
size_t import_names_precedence(const char *path);

/* Sorts the layout's sets, and sets their prefixes. */
int import_names_assign(import_scan *scan);

#endif
