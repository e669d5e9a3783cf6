// A program that knows shardplan only as an installed package.
#include <shardplan/client.h>

#include <iostream>

int main(int argc, char** argv) {
  const shardplan::Client client(argc > 1 ? argv[1] : "127.0.0.1:50051");

  shardplan::v1::InferSpmdRequest request;
  request.set_op("sum");
  request.mutable_process_mesh()->add_shape(8);
  shardplan::v1::TensorSpec& x = *request.add_inputs();
  x.add_shape(4096);
  x.mutable_dist_attr()->add_dims_mapping(0);

  const auto response = client.InferSpmd(request);
  if (!response.ok()) {
    std::cerr << response.status() << "\n";
    return 1;
  }
  std::cout << response->outputs(0).dist_attr().ShortDebugString() << "\n";
}
