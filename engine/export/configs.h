/* Comparing the configs of the models that are averaged. */
#ifndef ENGINE_EXPORT_CONFIGS_H
#define ENGINE_EXPORT_CONFIGS_H

#include "engine/export/select.h"

/* An object with the config of each model that `tensors` are of. Release it after a failure too. */
int configs_read(json_t **configs, const struct export_tensors *tensors,
                 const struct export_request *request);

/* Fails if the same tensors mean other things under `others`. Lists the rest of the settings that
 * differ and bear on what a model computes, as the keys of `differing`. `label` names the first. */
int configs_compare(json_t *differing, json_t *first, json_t *others, const char *label);

#endif
