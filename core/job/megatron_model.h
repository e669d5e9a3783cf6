// A model as Megatron-LM's flags.
#ifndef SHARDPLAN_CORE_JOB_MEGATRON_MODEL_H_
#define SHARDPLAN_CORE_JOB_MEGATRON_MODEL_H_

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "core/job/job.h"

namespace shardplan {

// Each has its dashes and its value.
struct Flags : std::vector<std::string> {
  template <typename... Value>
  void Add(absl::string_view name, const Value&... value) {
    push_back(
        absl::StrCat("--", name, sizeof...(value) > 0 ? " " : "", value...));
  }
};

struct MegatronModel {
  Flags flags;
  std::vector<std::string> lacking;  // What no flag can say.
};

MegatronModel DescribeToMegatron(const Job& job);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_MEGATRON_MODEL_H_
