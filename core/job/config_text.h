// Pieces of the trainers' configs, which are shell or Python.
#ifndef SHARDPLAN_CORE_JOB_CONFIG_TEXT_H_
#define SHARDPLAN_CORE_JOB_CONFIG_TEXT_H_

#include <string>

#include "absl/strings/string_view.h"

namespace shardplan {

// Lines that start with "# " and end in a newline.
std::string Comment(absl::string_view text);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_CONFIG_TEXT_H_
