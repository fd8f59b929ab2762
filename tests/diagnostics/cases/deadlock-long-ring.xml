<!-- No rank of the ring starts it. -->
<algo name="case" proto="Simple" nchannels="1" nchunksperloop="1" ngpus="10" coll="custom" inplace="0" outofplace="1">
  <gpu id="0" i_chunks="1" o_chunks="1" s_chunks="0">
    <tb id="0" send="1" recv="9" chan="0">
      <step s="0" type="rcs" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
  <gpu id="1" i_chunks="1" o_chunks="1" s_chunks="0">
    <tb id="0" send="2" recv="0" chan="0">
      <step s="0" type="rcs" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
  <gpu id="2" i_chunks="1" o_chunks="1" s_chunks="0">
    <tb id="0" send="3" recv="1" chan="0">
      <step s="0" type="rcs" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
  <gpu id="3" i_chunks="1" o_chunks="1" s_chunks="0">
    <tb id="0" send="4" recv="2" chan="0">
      <step s="0" type="rcs" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
  <gpu id="4" i_chunks="1" o_chunks="1" s_chunks="0">
    <tb id="0" send="5" recv="3" chan="0">
      <step s="0" type="rcs" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
  <gpu id="5" i_chunks="1" o_chunks="1" s_chunks="0">
    <tb id="0" send="6" recv="4" chan="0">
      <step s="0" type="rcs" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
  <gpu id="6" i_chunks="1" o_chunks="1" s_chunks="0">
    <tb id="0" send="7" recv="5" chan="0">
      <step s="0" type="rcs" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
  <gpu id="7" i_chunks="1" o_chunks="1" s_chunks="0">
    <tb id="0" send="8" recv="6" chan="0">
      <step s="0" type="rcs" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
  <gpu id="8" i_chunks="1" o_chunks="1" s_chunks="0">
    <tb id="0" send="9" recv="7" chan="0">
      <step s="0" type="rcs" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
  <gpu id="9" i_chunks="1" o_chunks="1" s_chunks="0">
    <tb id="0" send="0" recv="8" chan="0">
      <step s="0" type="rcs" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
</algo>
