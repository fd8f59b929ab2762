<!-- A copy shifts chunks over themselves. -->
<algo name="case" proto="Simple" nchannels="1" nchunksperloop="3" ngpus="1" coll="custom" inplace="1" outofplace="0">
  <gpu id="0" i_chunks="3" o_chunks="3" s_chunks="0">
    <tb id="0" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="0" dstbuf="o" dstoff="1" cnt="2" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
</algo>
