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
#include "shardplan/v1/job.pb.h"
#include "shardplan/v1/reshard.pb.h"
#include "shardplan/v1/shards.pb.h"

namespace shardplan {

// Files are PEM, and are read once, by the client's constructor.
struct TlsOptions {
  // The authorities that vouch for the server. Unset: the system's.
  std::optional<std::string> ca_file;
  // For mutual TLS: the client's certificate chain, and its unencrypted key.
  std::optional<std::string> cert_file;
  std::optional<std::string> key_file;
  // The name that the server's certificate must bear. Unset: the target's host.
  std::optional<std::string> server_name;
};

struct ClientOptions {
  // How long a call may take, retries included. May be infinite. Unset: 10
  // minutes for PlanGraph and PlanJob, and 30 seconds for the others.
  std::optional<absl::Duration> timeout;
  // How long a call tries to connect again if this client has never reached a
  // server, so that a wrong address or certificate is reported soon.
  absl::Duration connect_timeout = absl::Seconds(5);
  // Unset: plaintext.
  std::optional<TlsOptions> tls;
  // How long a call waits for a server once the client has lost them all.
  absl::Duration reconnect_timeout = absl::Seconds(20);
};

struct CallOptions {
  // Replaces the client's timeout for this call.
  std::optional<absl::Duration> timeout;
};

class Connection;

// One method per RPC. An error has the gRPC status's code and message. Calls go
// to the target's addresses in turn. One that a server turns away for now, or
// does not finish, is tried again with backoff until its timeout.
//
// Thread-safe. Copies are cheap and share their connections.
class Client {
 public:
  // `target` is HOST:PORT or any gRPC target name. The first call connects.
  explicit Client(const std::string& target, const ClientOptions& options = {});

  // What is wrong with the target or the TLS options, if anything. Every call
  // fails with it.
  absl::Status status() const;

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

  absl::StatusOr<v1::PlanJobResponse> PlanJob(
      const v1::PlanJobRequest& request, const CallOptions& options = {}) const;

  absl::StatusOr<v1::ListRulesResponse> ListRules(
      const v1::ListRulesRequest& request = {},
      const CallOptions& options = {}) const;

  absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo(
      const v1::GetServerInfoRequest& request = {},
      const CallOptions& options = {}) const;

  // Whether gRPC's health service reports SERVING. The target may also be a
  // server's --health_listen.
  absl::StatusOr<bool> IsServing(const CallOptions& options = {}) const;

 private:
  // Keeps gRPC's headers, which are slow to compile, out of callers' code.
  std::shared_ptr<const Connection> connection_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CLIENT_H_
