#ifndef SHARDPLAN_SERVER_TRANSPORT_GRPC_ENDPOINT_H_
#define SHARDPLAN_SERVER_TRANSPORT_GRPC_ENDPOINT_H_

#include <atomic>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/capacity/capacity.h"
#include "server/handlers/handlers.h"
#include "server/log/log.h"
#include "server/options.h"
#include "server/transport/address.h"
#include "server/transport/health_endpoint.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace shardplan::server {

// Serves ShardPlanner, with gRPC's health and reflection services.
class GrpcEndpoint {
 public:
  // The last three must outlive the endpoint.
  static absl::StatusOr<std::unique_ptr<GrpcEndpoint>> Start(
      const Options& options, const Environment& environment,
      Capacity& capacity, Log& log);
  ~GrpcEndpoint();

  // With the port that was bound.
  const Address& address() const { return address_; }
  // Null without `Options::health_listen`.
  const HealthEndpoint* health() const { return health_.get(); }

  // Reports NOT_SERVING, and after `delay` takes no new calls and waits for
  // those in flight. Cancels any that are left after a further `grace`. Idle
  // connections and streams that only watch are not waited for.
  void Drain(absl::Duration delay, absl::Duration grace);

 private:
  GrpcEndpoint();

  Address address_;
  std::atomic<int> open_calls_ = 0;
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<HealthEndpoint> health_;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_TRANSPORT_GRPC_ENDPOINT_H_
