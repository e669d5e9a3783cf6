#include "server/transport/health_endpoint.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <vector>

#include "server/limits.h"
#include "server/transport/keepalive.h"

namespace shardplan::server {
namespace {

// Reflection adds itself to every server of the process, as a plugin.
class NoPlugins final : public grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>*
                         plugins) override {
    plugins->clear();
  }
};

}  // namespace

HealthEndpoint::HealthEndpoint()
    : unimplemented_(std::make_unique<grpc::CallbackGenericService>()) {}

HealthEndpoint::~HealthEndpoint() {
  // Without a deadline, this would wait for watchers.
  if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
}

absl::StatusOr<std::unique_ptr<HealthEndpoint>> HealthEndpoint::Start(
    const Address& address, const std::string& service) {
  std::unique_ptr<HealthEndpoint> endpoint(new HealthEndpoint);
  endpoint->address_ = address;

  grpc::EnableDefaultHealthCheckService(true);
  grpc::ServerBuilder builder;
  builder.SetOption(std::make_unique<NoPlugins>());
  // gRPC starts no server without a service besides health.
  builder.RegisterCallbackGenericService(endpoint->unimplemented_.get());
  builder.AddListeningPort(address.ToString(),
                           grpc::InsecureServerCredentials(),
                           &endpoint->address_.port);
  KeepAlive(builder);
  // Anyone may call here, so nobody gets to take much memory.
  builder.SetMaxReceiveMessageSize(kKiB);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(32 * kMiB));
  for (const char* off : {GRPC_ARG_ALLOW_REUSEPORT, GRPC_ARG_ENABLE_CHANNELZ,
                          GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION}) {
    builder.AddChannelArgument(off, 0);
  }

  endpoint->server_ = builder.BuildAndStart();
  if (endpoint->server_ == nullptr) {
    return CannotListen("--health_listen", address);
  }
  endpoint->server_->GetHealthCheckService()->SetServingStatus(service, true);
  return endpoint;
}

void HealthEndpoint::ReportNotServing() {
  server_->GetHealthCheckService()->Shutdown();
}

}  // namespace shardplan::server
