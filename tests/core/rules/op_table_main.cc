#include <iostream>

#include "tests/core/rules/op_table.h"

int main() { std::cout << shardplan::OpTable(); }
