#include "tests/client/mock_server.h"

#include <utility>

#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "shardplan/v1/service.grpc.pb.h"

namespace shardplan {

class MockServer::Service final : public v1::ShardPlanner::Service {
 public:
  Service(BatchHandler batch, v1::GetServerInfoResponse info)
      : batch_(std::move(batch)), info_(std::move(info)) {
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0",
                                    grpc::InsecureServerCredentials(), &port_)
                  .SetMaxReceiveMessageSize(-1)
                  .RegisterService(this)
                  .BuildAndStart();
  }

  int port() const { return port_; }

  grpc::Status BatchInferSpmd(grpc::ServerContext*,
                              const v1::BatchInferSpmdRequest* request,
                              v1::BatchInferSpmdResponse* response) override {
    const absl::Status status = batch_(*request, *response);
    return {static_cast<grpc::StatusCode>(status.code()),
            std::string{status.message()}};
  }

  grpc::Status GetServerInfo(grpc::ServerContext*,
                             const v1::GetServerInfoRequest*,
                             v1::GetServerInfoResponse* response) override {
    *response = info_;
    return grpc::Status::OK;
  }

 private:
  BatchHandler batch_;
  v1::GetServerInfoResponse info_;
  int port_ = 0;
  // Last, so that it stops before its handlers' state goes.
  std::unique_ptr<grpc::Server> server_;
};

MockServer::MockServer(BatchHandler batch, v1::GetServerInfoResponse info)
    : service_(std::make_unique<Service>(std::move(batch), std::move(info))),
      address_("127.0.0.1:" + std::to_string(service_->port())) {}

MockServer::~MockServer() = default;

}  // namespace shardplan
