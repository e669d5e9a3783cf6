#ifndef SHARDPLAN_SERVER_TRANSPORT_GRPC_ENDPOINT_H_
#define SHARDPLAN_SERVER_TRANSPORT_GRPC_ENDPOINT_H_

#include <atomic>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/capacity/capacity.h"
#include "server/handlers/handlers.h"
#include "server/log/log.h"
#include "server/options/address.h"
#include "server/options/options.h"

namespace grpc {
class CallbackGenericService;
class Server;
class Service;
}  // namespace grpc

namespace shardplan::server {

// Serves ShardPlanner, with gRPC's health and reflection services. A second
// port may serve health alone, in plaintext: Kubernetes' probes cannot use TLS.
class GrpcEndpoint {
 public:
  // The last three must outlive the endpoint.
  static absl::StatusOr<std::unique_ptr<GrpcEndpoint>> Start(
      const Options& options, const Environment& environment,
      Capacity& capacity, Log& log);
  ~GrpcEndpoint();

  // With the ports that were bound.
  const Address& address() const { return address_; }
  const std::optional<Address>& health_address() const {
    return health_address_;
  }

  // Reports NOT_SERVING, and after `delay` takes no new calls and waits for
  // those in flight. Cancels any that are left after a further `grace`. Idle
  // connections and streams that only watch are not waited for.
  void Drain(absl::Duration delay, absl::Duration grace);

 private:
  GrpcEndpoint();
  absl::Status StartHealthPort();

  Address address_;
  std::atomic<int> open_calls_ = 0;
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;

  std::optional<Address> health_address_;
  std::unique_ptr<grpc::CallbackGenericService> unimplemented_;
  std::unique_ptr<grpc::Server> health_server_;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_TRANSPORT_GRPC_ENDPOINT_H_
