/* What PEFT's adapter_config.json says about merging its adapter. No I/O. */
#ifndef ENGINE_FORMATS_LORA_CONFIG_H
#define ENGINE_FORMATS_LORA_CONFIG_H

#include <jansson.h>
#include <stdint.h>

#define ADAPTER_CONFIG_NAME "adapter_config.json"

enum {
    ADAPTER_CONFIG_MAX_BYTES = 4000000
};

/* Gives an object, for json_decref. */
int lora_config_parse(json_t **config, const char *text);

/* Fails, naming the setting, unless each layer's update is a multiple of B A. */
int lora_config_check(json_t *config);

/* That multiple, for the layer of this name in the base. */
int lora_config_scale(double *scale, const json_t *config, const char *layer, int64_t rank);

/* Its init_lora_weights, if that may have changed the base too; or NULL. */
const char *lora_config_find_base_change(const json_t *config);

/* A setting by which equal tensors would be different adapters, or NULL. */
const char *lora_config_find_difference(const json_t *a, const json_t *b);

#endif
