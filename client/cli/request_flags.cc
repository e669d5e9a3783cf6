#include "client/cli/request_flags.h"

#include <string>
#include <utility>

#include "absl/flags/flag.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "client/cli/flags.h"
#include "client/cli/notation.h"
#include "client/cli/quantity.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

absl::StatusOr<v1::Policy> ParsePolicy(absl::string_view text) {
  v1::Policy policy = v1::POLICY_UNSPECIFIED;
  v1::Policy_Parse(absl::AsciiStrToUpper(text), &policy);
  if (policy != v1::POLICY_UNSPECIFIED) return policy;
  return absl::InvalidArgumentError(
      absl::StrCat("got '", text, "', but expected cheapest or propagate"));
}

// Leaves `value` alone if the flag is not given.
template <typename Parser, typename Value>
absl::Status Read(const absl::Flag<std::string>& flag, Parser parse,
                  Value& value) {
  const std::string text = absl::GetFlag(flag);
  if (text.empty()) return absl::OkStatus();
  const auto parsed = parse(text);
  if (!parsed.ok()) {
    return At(absl::StrCat("--", absl::GetFlagReflectionHandle(flag).Name()),
              parsed.status());
  }
  value = *parsed;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<RequestFlags> RequestFlags::Parse() {
  RequestFlags flags;
  RETURN_IF_ERROR(Read(FLAGS_policy, ParsePolicy, flags.policy_));
  RETURN_IF_ERROR(Read(FLAGS_gap, ParseGap, flags.gap_));
  RETURN_IF_ERROR(Read(FLAGS_links, ParseLinks, flags.links_));
  RETURN_IF_ERROR(Read(FLAGS_flops, ParseFlops, flags.flops_per_second_));
  RETURN_IF_ERROR(Read(FLAGS_memory_bandwidth, ParseBytesPerSecond,
                       flags.memory_bytes_per_second_));
  RETURN_IF_ERROR(Read(FLAGS_memory, ParseBudget, flags.memory_bytes_));
  return flags;
}

bool RequestFlags::SetsCluster() const {
  return !links_.empty() || flops_per_second_.has_value() ||
         memory_bytes_per_second_.has_value() || memory_bytes_.has_value();
}

void RequestFlags::SetChoice(v1::InferSpmdRequest& request) const {
  if (policy_.has_value()) request.set_policy(*policy_);
  if (absl::GetFlag(FLAGS_explain)) request.set_explain(true);
}

template <typename Request>
absl::Status RequestFlags::SetCluster(Request& request) const {
  if (!SetsCluster()) return absl::OkStatus();
  v1::Cluster& cluster = *request.mutable_cluster();
  const int mesh_rank = request.process_mesh().shape_size();
  if (links_.size() > 1 && std::ssize(links_) != mesh_rank) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--links: got ", links_.size(), ", but the mesh has ",
        Counted(mesh_rank, "dim"), "; give a link for each, or one for all"));
  }
  if (!links_.empty()) {
    cluster.clear_links();
    for (int dim = 0; dim < mesh_rank; ++dim) {
      *cluster.add_links() = links_[dim % links_.size()];
    }
  }
  cluster.set_flops_per_second(
      flops_per_second_.value_or(cluster.flops_per_second()));
  cluster.set_memory_bytes_per_second(
      memory_bytes_per_second_.value_or(cluster.memory_bytes_per_second()));
  cluster.set_memory_bytes(memory_bytes_.value_or(cluster.memory_bytes()));
  return absl::OkStatus();
}

absl::Status RequestFlags::ApplyTo(v1::InferSpmdRequest& request) const {
  SetChoice(request);
  if (SetsCluster() && request.policy() != v1::CHEAPEST && !request.explain()) {
    return absl::InvalidArgumentError(
        "--links, --flops and --memory_bandwidth price nothing without "
        "--policy=cheapest or --explain");
  }
  return SetCluster(request);
}

absl::Status RequestFlags::ApplyTo(v1::ListStrategiesRequest& request) const {
  request.set_limit(absl::GetFlag(FLAGS_limit).value_or(request.limit()));
  // The server says best that the call is missing.
  if (!request.has_request()) return absl::OkStatus();
  SetChoice(*request.mutable_request());
  return SetCluster(*request.mutable_request());
}

absl::Status RequestFlags::ApplyTo(v1::PlanReshardRequest& request) const {
  return SetCluster(request);
}

absl::Status RequestFlags::ApplyTo(v1::PlanGraphRequest& request) const {
  if (policy_.has_value()) request.set_policy(*policy_);
  if (gap_.has_value()) {
    if (request.policy() == v1::PROPAGATE) {
      return absl::InvalidArgumentError(
          "--gap needs --policy=cheapest: PROPAGATE does not search");
    }
    request.set_relative_gap(*gap_);
  }
  return SetCluster(request);
}

}  // namespace shardplan::cli
