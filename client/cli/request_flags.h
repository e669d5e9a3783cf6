// The flags that set a request's policy and cluster. Each one that is given
// replaces what a request from a file says.
#ifndef SHARDPLAN_CLIENT_CLI_REQUEST_FLAGS_H_
#define SHARDPLAN_CLIENT_CLI_REQUEST_FLAGS_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "shardplan/v1/graph.pb.h"
#include "shardplan/v1/inference.pb.h"
#include "shardplan/v1/reshard.pb.h"

namespace shardplan::cli {

// `flags`, and those that describe the links between processes.
std::vector<absl::string_view> WithLinkFlags(
    std::vector<absl::string_view> flags);

class RequestFlags {
 public:
  // An error names the flag.
  static absl::StatusOr<RequestFlags> Parse();

  // Refuses to set the cluster of a request whose answer is not priced.
  absl::Status ApplyTo(v1::InferSpmdRequest& request) const;
  absl::Status ApplyTo(v1::ListStrategiesRequest& request) const;
  absl::Status ApplyTo(v1::PlanReshardRequest& request) const;
  absl::Status ApplyTo(v1::PlanGraphRequest& request) const;
  void ApplyTo(v1::Hardware& hardware) const;

 private:
  bool SetsCluster() const;
  void SetChoice(v1::InferSpmdRequest& request) const;
  absl::Status SetHardware(v1::Cluster& cluster) const;
  template <typename Request>
  absl::Status SetCluster(Request& request) const;

  std::optional<v1::Policy> policy_;
  std::optional<double> gap_;
  v1::Hardware hardware_;  // Without the two rates below.
  std::vector<v1::Cluster::Link> links_;
  std::optional<double> flops_per_second_;
  std::optional<double> memory_bytes_per_second_;
  std::optional<int64_t> memory_bytes_;
};

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_REQUEST_FLAGS_H_
