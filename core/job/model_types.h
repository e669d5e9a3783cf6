// The model types of Hugging Face's transformers that a job may name.
#ifndef SHARDPLAN_CORE_JOB_MODEL_TYPES_H_
#define SHARDPLAN_CORE_JOB_MODEL_TYPES_H_

#include <vector>

#include "core/job/config_reader.h"
#include "core/job/transformer.h"

namespace shardplan {

struct ModelType {
  // Its name, and the traits that its code has whatever the config says.
  Transformer fixed;
  // Every key that bears on what it builds, under Llama's name if it has one.
  std::vector<ConfigKey> keys;
  bool heads_divide_hidden = false;  // Or else transformers refuses it.
  int window_period = 1;  // Without layer_types, one in so many has a window.
};

const std::vector<ModelType>& ModelTypes();

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_MODEL_TYPES_H_
