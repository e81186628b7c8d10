/* The catalog's tables and views. */
#ifndef CATALOG_SCHEMA_H
#define CATALOG_SCHEMA_H

#include "catalog/connection.h"

/* The documented views, for messages. */
extern const char schema_view_names[];

/* Fills an empty database. */
int schema_create(struct connection *connection);

/* Gives CKPT_ECORRUPT for any schema but ours. */
int schema_check(struct connection *connection);

#endif
