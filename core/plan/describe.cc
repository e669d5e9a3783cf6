#include "core/plan/describe.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/counted.h"

namespace shardplan {
namespace {

using enum MeshDimUse::Cut;

// A sentence leaves out what is less than this share of the whole.
constexpr double kNotable = 0.1;
constexpr absl::string_view kTensor = "tensor parallelism";

// "a, b and c".
std::string Listed(absl::Span<const std::string> items) {
  if (items.size() == 1) return items[0];
  return absl::StrCat(absl::StrJoin(items.first(items.size() - 1), ", "),
                      " and ", items.back());
}

MeshDimUse UseOf(const Plan& plan, int mesh_dim) {
  if (!plan.pipeline) return plan.summary.mesh_dim_uses[mesh_dim];
  const auto add = [](const auto& more, auto& sums) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += more[i];
  };
  MeshDimUse sum;
  for (const Plan& stage : plan.pipeline->plans) {
    const MeshDimUse& use = stage.summary.mesh_dim_uses[mesh_dim];
    add(use.flops, sum.flops);
    add(use.norm_elements, sum.norm_elements);
    add(use.parameter_elements, sum.parameter_elements);
  }
  return sum;
}

struct Kind {
  absl::string_view name;
  absl::string_view divided;  // Empty for copies.
  double share;               // Of the flops.
};

// The notable kinds of parallelism, the largest first.
std::vector<Kind> KindsOf(const MeshDimUse& use) {
  const auto& flops = use.flops;
  // Where attention cuts only its batch or only its queries, that settles what
  // the other nodes' rows are, however those are laid out.
  double data = flops[kFirstDim];
  double context = flops[kInnerDim];
  if (flops[kBatch] > 0 && flops[kQueries] == 0) {
    data += std::exchange(context, 0);
  } else if (flops[kQueries] > 0 && flops[kBatch] == 0) {
    context += std::exchange(data, 0);
  }
  // Heads are also cut where a sequence's shares are swapped for them.
  double tensor = flops[kFeatures];
  (context > tensor ? context : tensor) += flops[kHeads];
  const bool attends = flops[kQueries] + flops[kHeads] > 0;
  std::vector<Kind> kinds = {
      {"data parallelism", "the batch", data + flops[kBatch]},
      {"context parallelism", attends ? "each sequence" : "each sample",
       context + flops[kQueries]},
      {kTensor, "each layer's features", tensor},
      {"expert parallelism", "the experts", flops[kExperts]},
      {"repeated work", "", flops[kNothing]}};
  const double total = absl::c_accumulate(flops, 0.0);
  for (Kind& kind : kinds) kind.share = total > 0 ? kind.share / total : 0;
  std::erase_if(kinds, [](const Kind& kind) { return kind.share < kNotable; });
  absl::c_stable_sort(
      kinds, [](const Kind& a, const Kind& b) { return a.share > b.share; });
  return kinds;
}

// Whether the norms divide their rows, as the matmuls do their weights.
bool IsSequenceParallel(const MeshDimUse& use) {
  const auto& norms = use.norm_elements;
  return norms[kFirstDim] + norms[kInnerDim] > norms[kNothing];
}

// Adds the commonest way of sharding parameters, if that is notable.
void AddSharding(const MeshDimUse& use, std::string& title,
                 std::vector<std::string>& divided) {
  constexpr std::array<absl::string_view, MeshDimUse::kStorages> kNames = {
      "", "with ZeRO-1", "with ZeRO-2", "fully sharded (ZeRO-3)",
      "fully sharded"};
  const auto& elements = use.parameter_elements;
  const auto level =
      std::max_element(elements.begin() + 1, elements.end()) - elements.begin();
  if (elements[level] == 0) return;
  const double share = elements[level] / absl::c_accumulate(elements, 0.0);
  if (share < kNotable) return;
  absl::StrAppend(&title, ", ", kNames[level]);
  if (share < 1 - kNotable) {
    absl::StrAppend(&title, share > 0.5 ? " for most" : " for some",
                    " weights");
  }
  if (level > 2) {
    divided.emplace_back("the stored weights");
    return;
  }
  if (level == 2) divided.emplace_back("the gradients");
  divided.emplace_back("the optimizer's state");
}

std::string DescribeUse(const MeshDimUse& use, int64_t size) {
  const std::vector<Kind> kinds = KindsOf(use);
  std::vector<std::string> names, divided;
  for (const Kind& kind : kinds) {
    names.push_back(absl::StrFormat("%s (%.0f%%%s)", kind.name,
                                    100 * kind.share,
                                    names.empty() ? " of the flops" : ""));
    if (!kind.divided.empty()) divided.emplace_back(kind.divided);
  }
  const bool copies = divided.empty();
  const bool is_pure = !copies && kinds[0].share > 1 - kNotable / 2;
  std::string title = absl::StrCat(
      size, "-way ",
      copies ? "replication"
      : is_pure
          ? std::string(kinds[0].name)
          : absl::StrCat(kinds.size() > 1 ? "mix of " : "", Listed(names)));
  // Tensor parallelism reads too few weights whole for their storage to count.
  if (divided.size() != 1 || kinds[0].name != kTensor) {
    AddSharding(use, title, divided);
  } else if (IsSequenceParallel(use)) {
    absl::StrAppend(&title, ", with sequence parallelism");
    divided.emplace_back("the tokens between the matmuls");
  }
  if (divided.empty()) {
    return absl::StrCat(title,
                        ": the devices hold copies, and do the same work.");
  }
  return absl::StrCat(title, ": the devices ",
                      copies ? "do the same work, but " : "", "divide ",
                      Listed(divided), ".");
}

std::string DescribePipeline(const Plan& plan) {
  const size_t stages = plan.pipeline->stages.size();
  const size_t chunks = plan.pipeline->chunks.size() / stages;
  return absl::StrCat(
      stages, "-way pipeline parallelism: the devices divide the layers",
      chunks > 1 ? absl::StrCat(", in ", chunks, " interleaved chunks each")
                 : "",
      ", and pass on ",
      Counted(plan.microbatches, "microbatch", "microbatches"), " in a step.");
}

std::string DescribeModel(const Graph& graph) {
  double count = 0;
  for (const Graph::Input& input : graph.inputs) {
    if (!input.parameter) continue;
    count += static_cast<double>(ElementCount(input.tensor.shape));
  }
  return absl::StrCat(graph.name.empty() ? "a model" : graph.name, " with ",
                      count == 0 ? "no" : FormatCount(count),
                      count == 1 ? " parameter" : " parameters");
}

std::string DescribeHardware(int64_t count, const Cluster& cluster) {
  if (cluster.device() != nullptr) {
    return DescribeDevices(*cluster.device(), count);
  }
  return absl::StrFormat("%s of %.4g TFLOP/s, priced by raw rates",
                         Counted(count, "device"),
                         cluster.flops_per_second() / 1e12);
}

}  // namespace

std::string FormatCount(double count) {
  for (const absl::string_view unit : {"", "K", "M", "B"}) {
    if (count < 999.5) return absl::StrFormat("%.3g%s", count, unit);
    count /= 1000;
  }
  return absl::StrFormat("%.3gT", count);
}

Plan::Description Describe(const Plan& plan, const Graph& graph,
                           const ProcessMesh& mesh, const Cluster& cluster) {
  Plan::Description description = {
      DescribeModel(graph), DescribeHardware(mesh.process_count(), cluster)};
  for (int mesh_dim = 0; mesh_dim < mesh.rank(); ++mesh_dim) {
    description.parallelism.push_back(
        mesh.size(mesh_dim) == 1 ? "No parallelism: there is one device."
        : plan.pipeline && plan.pipeline->mesh_dim == mesh_dim
            ? DescribePipeline(plan)
            : DescribeUse(UseOf(plan, mesh_dim), mesh.size(mesh_dim)));
  }
  return description;
}

}  // namespace shardplan
