// The C++ client of the shardplan service.
#ifndef SHARDPLAN_CLIENT_H_
#define SHARDPLAN_CLIENT_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "shardplan/v1/catalog.pb.h"
#include "shardplan/v1/graph.pb.h"
#include "shardplan/v1/inference.pb.h"
#include "shardplan/v1/reshard.pb.h"
#include "shardplan/v1/shards.pb.h"

namespace shardplan {

struct ClientOptions {
  // How long a call may take, retries included. May be infinite. Unset: 10
  // minutes for PlanGraph, and 30 seconds for the others.
  std::optional<absl::Duration> timeout;
};

struct CallOptions {
  // Replaces the client's timeout for this call.
  std::optional<absl::Duration> timeout;
};

// One method per RPC. An error has the gRPC status's code and message. A call
// that meets UNAVAILABLE is tried up to five times, with backoff.
//
// Thread-safe. Copies are cheap and share one connection.
class Client {
 public:
  // `target` is HOST:PORT or any gRPC target name. The first call connects.
  explicit Client(const std::string& target, const ClientOptions& options = {});

  absl::StatusOr<v1::InferSpmdResponse> InferSpmd(
      const v1::InferSpmdRequest& request,
      const CallOptions& options = {}) const;

  // Succeeds even if some items fail: each result holds an answer or an error.
  absl::StatusOr<v1::BatchInferSpmdResponse> BatchInferSpmd(
      const v1::BatchInferSpmdRequest& request,
      const CallOptions& options = {}) const;

  absl::StatusOr<v1::LocateShardsResponse> LocateShards(
      const v1::LocateShardsRequest& request,
      const CallOptions& options = {}) const;

  absl::StatusOr<v1::PlanReshardResponse> PlanReshard(
      const v1::PlanReshardRequest& request,
      const CallOptions& options = {}) const;

  absl::StatusOr<v1::ListStrategiesResponse> ListStrategies(
      const v1::ListStrategiesRequest& request,
      const CallOptions& options = {}) const;

  absl::StatusOr<v1::PlanGraphResponse> PlanGraph(
      const v1::PlanGraphRequest& request,
      const CallOptions& options = {}) const;

  absl::StatusOr<v1::ListRulesResponse> ListRules(
      const v1::ListRulesRequest& request = {},
      const CallOptions& options = {}) const;

  absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo(
      const v1::GetServerInfoRequest& request = {},
      const CallOptions& options = {}) const;

 private:
  // Keeps gRPC's headers, which are slow to compile, out of callers' code.
  class Connection;
  std::shared_ptr<const Connection> connection_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CLIENT_H_
