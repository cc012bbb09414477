// The answers to one mover's reads, which wait here until they are due.
// A mover asks for at most BEATS_AHEAD, so there is always room.
module board_answers #(parameter BITS = 64, BEATS_AHEAD = 2) (
    input clk, rst,
    input [31:0] now,
    input arrives,
    input [31:0] arriving_due,
    input [BITS-1:0] arriving_data,
    output valid,
    input ready,
    output [BITS-1:0] data
);
    localparam PLACE_BITS = $clog2(BEATS_AHEAD);

    reg [BITS-1:0] datas [0:2**PLACE_BITS-1];
    reg [31:0] dues [0:2**PLACE_BITS-1];
    reg [PLACE_BITS:0] arrived, released, taken;
    // Each is released a cycle before it is due, so that the core need not wait for the comparison.
    wire is_waiting = arrived != released;
    wire [31:0] cycles_late = now + 1 - (is_waiting ? dues[released[PLACE_BITS-1:0]] : arriving_due);

    assign valid = released != taken;
    assign data = datas[taken[PLACE_BITS-1:0]];

    always @(posedge clk) begin
        if (arrives) begin
            datas[arrived[PLACE_BITS-1:0]] <= arriving_data;
            dues[arrived[PLACE_BITS-1:0]] <= arriving_due;
            arrived <= arrived + 1;
        end
        if ((is_waiting || arrives) && !cycles_late[31]) released <= released + 1;
        if (valid && ready) taken <= taken + 1;
        if (rst) {arrived, released, taken} <= 0;
    end
endmodule
