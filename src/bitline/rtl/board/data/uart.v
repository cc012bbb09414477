// A UART that sends: a start bit, 8 bits from the lowest, and a stop bit.
module board_uart #(parameter BIT_CYCLES = 25) (
    input clk, rst,
    input send,  // taken in a cycle in which `idle` is high
    input [7:0] data,
    output idle,
    output tx
);
    reg [8:0] frame;
    reg [3:0] bits_left;
    reg [$clog2(BIT_CYCLES)-1:0] cycles_left;

    assign idle = bits_left == 0;
    assign tx = frame[0] | idle;

    always @(posedge clk)
        if (rst) begin
            bits_left <= 0;
        end else if (idle) begin
            frame <= {data, 1'b0};
            bits_left <= send ? 10 : 0;
            cycles_left <= BIT_CYCLES - 1;
        end else if (cycles_left == 0) begin
            frame <= {1'b1, frame[8:1]};
            bits_left <= bits_left - 1;
            cycles_left <= BIT_CYCLES - 1;
        end else begin
            cycles_left <= cycles_left - 1;
        end
endmodule
